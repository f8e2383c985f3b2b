"""Runs a package on the probes once, and measures what it gives against the reference. Nothing is judged here."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from convert_cli import tasks
from convert_cli.calls import Run, Runtime
from convert_cli.errors import InputError
from convert_cli.package.saved import Saved
from convert_cli.parity import limits
from convert_cli.parity.diagnosis import LayerWatch
from convert_cli.parity.metrics import Metrics, measure
from convert_cli.parity.reference import Reference
from convert_cli.parity.routing import RouterWatch

# The logits of this many positions and tokens are compared at once.
_MEASURED_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Against:
    """How far the package is from one reference, at each row."""

    reference: Reference
    metrics: Metrics


@dataclass(frozen=True)
class Observation:
    runs: Sequence[Run]
    # The model as its authors saved it.
    original: Against
    # The model with the package's compressed weights. Without any, it is the original.
    same_weights: Against
    layers: LayerWatch
    routers: RouterWatch


def observe(
    bundle: Saved,
    runtime: Runtime,
    reference: Reference,
    top_k: int,
    tie_margin: float,
    advance: Callable[[float], None],
) -> Observation:
    metadata, probes = bundle.metadata, reference.probes
    runs = list(map(tasks.of_text(metadata.settings).calls, probes))
    layers, routers = LayerWatch(metadata, probes), RouterWatch(bundle, probes, runs)
    pieces = runtime.output_rows(runs, layers.watchers() | routers.watchers(), advance)
    # The watchers have all been called by the first piece.
    pieces = itertools.chain([next(pieces)], pieces)
    # A router's margin is a fraction of its largest score, which is several times its scores' spread.
    followed = routers.followed(reference.quantised or reference, limits.of_rounding(metadata.settings).tie_margin / 8)
    references = [reference, followed] if reference.quantised else [followed]
    metric = functools.partial(measure, top_k=top_k, tie_margin=tie_margin, is_shifted=metadata.shifts_logits)
    sides = _measure(pieces, references, metric)
    return Observation(runs, sides[0], sides[-1], layers, routers)


def _measure(
    pieces: Iterator[torch.Tensor], references: Sequence[Reference], metric: Callable[..., Metrics]
) -> list[Against]:
    vocabulary = references[0].vocabulary
    next_ids = torch.tensor([token for probe in references[0].probes for token in probe.next_ids()])
    step, start = max(1, _MEASURED_ELEMENTS // vocabulary), 0
    parts: list[list[Metrics]] = [[] for _ in references]
    for actual in pieces:
        if actual.shape[-1] != vocabulary:
            raise InputError(f"The package has {actual.shape[-1]} logits, and the model {vocabulary}.")
        following = next_ids[start : start + len(actual)]
        for reference, measured in zip(references, parts, strict=True):
            expected = reference.expected(start, start + len(actual))
            for rows in (slice(first, first + step) for first in range(0, len(actual), step)):
                measured.append(metric(expected[rows], actual[rows], following[rows]))
        start += len(actual)
    assert start == len(next_ids), "the runtime returned too few positions"
    return [Against(reference, Metrics.join(own)) for reference, own in zip(references, parts, strict=True)]
