"""Runs a task's cases through the unpatched model in fp32, without any padding."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convert_cli.errors import ConversionError, Error
from convert_cli.parity import chunked_attention, sketches
from convert_cli.progress import Progress
from convert_cli.source import deferred
from convert_cli.source.model import layers
from convert_cli.tasks.probes import Probe
from convert_cli.tasks.tokenising import Encoded, PackageUsage
from convert_cli.tasks.vector import Case, VectorTask
from convert_cli.torch_internals import tree_leaves

_BATCH_TOKENS, _WATCHED = 1024, 8


@dataclass(frozen=True)
class Cases:
    cases: tuple[Case, ...]
    usage: PackageUsage

    @property
    def probes(self) -> list[Probe]:
        """The tokens at which the layers' outputs are compared."""
        return [Probe(case.name, case.encoded.ids, _watched(case.encoded)) for case in self.cases]


@dataclass(frozen=True)
class Vectors:
    """One model's answers, with a row for each case."""

    fingerprint: str
    vectors: Tensor
    # By layer: a sketch of its output at each watched token, and that output's largest magnitude.
    sketches: dict[str, Tensor]
    peaks: dict[str, float]


@dataclass(frozen=True)
class Results:
    given: Cases
    original: Vectors
    # For a compressed package: the answers of the model with that package's weights.
    quantised: Vectors | None = None
    is_saved: bool = False


@torch.no_grad()
def run(task: VectorTask, model: Any, given: Cases, fingerprint: str, progress: Progress) -> Vectors:
    stack, batches = layers(model), list(_batches([case.encoded for case in given.cases]))
    vectors: dict[Encoded, Tensor] = {}
    drawn: dict[str, dict[Encoded, Tensor]] = {}
    peaks: dict[str, float] = {}

    def watch(path: str, batch: list[Encoded], module: Any, args: Any, result: Any) -> None:
        hidden = deferred.whole(next((x for x in tree_leaves(result) if torch.is_tensor(x)), torch.zeros(())))
        if hidden.shape[-3:-1] == (len(batch), _length(batch[0])):
            peaks[path] = max(peaks.get(path, 0.0), sketches.peak(hidden))
            for member, encoded in enumerate(batch):
                drawn.setdefault(path, {})[encoded] = sketches.sketch(hidden, member, list(_watched(encoded)))

    for number, batch in enumerate(batches):
        progress("Running PyTorch", number, len(batches))
        feeds = [task.feed(encoded, _length(batch[0]), given.usage.pad_id).values() for encoded in batch]
        inputs = [torch.cat(list(map(torch.from_numpy, rows))) for rows in zip(*feeds, strict=True)]
        with ExitStack() as hooks:
            for path, layer in stack.items():
                hooks.enter_context(layer.register_forward_hook(partial(watch, path, batch)))
            vectors |= zip(batch, _computed(task, model, inputs), strict=True)
    order = [case.encoded for case in given.cases]
    complete = {path: torch.cat([own[one] for one in order]) for path, own in drawn.items() if len(own) == len(vectors)}
    return Vectors(fingerprint, torch.stack([vectors[one] for one in order]), complete, peaks)


def _watched(encoded: Encoded) -> tuple[int, ...]:
    last = len(encoded.ids) - 1
    return tuple(sorted({last * step // (_WATCHED - 1) for step in range(_WATCHED)}))


def _batches(texts: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    """Only texts of one length share a pass. With padding, a model that lets it in would err alike on both sides."""
    for width, group in itertools.groupby(sorted(dict.fromkeys(texts), key=_length), _length):
        same, count = list(group), max(1, _BATCH_TOKENS // width)
        yield from (same[first : first + count] for first in range(0, len(same), count))


def _length(encoded: Encoded) -> int:
    return len(encoded.ids)


def _computed(task: VectorTask, model: Any, inputs: Sequence[Tensor]) -> Tensor:
    try:
        return chunked_attention.computed(lambda: deferred.whole(task.compute(model, *inputs)))
    except Error:
        raise
    except Exception as error:
        raise ConversionError(f"transformers cannot run this model. {type(error).__name__}: {error}") from error
