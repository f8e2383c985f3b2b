"""Runs the probes through the unpatched transformers model in fp32, with its weights read as they are used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from convert_cli.errors import ConversionError, Error
from convert_cli.parity import chunked_attention, sketches, spelling
from convert_cli.progress import Progress
from convert_cli.source import deferred
from convert_cli.source.model import Source, layers
from convert_cli.tasks.probes import Probe
from convert_cli.torch_internals import tree_leaves

_BATCH_TOKENS = 2560

# From the model, the numbers of a batch's probes and its width, what is in force while the model runs on it.
Steering = Callable[[Any, list[int], int], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Expected:
    """The reference's logits at some positions: all of them, or those of the tokens `ids`."""

    logits: torch.Tensor
    # These two are of all the logits. The spread is their standard deviation.
    log_sum_exp: torch.Tensor
    spread: torch.Tensor
    ids: torch.Tensor | None = None

    def __getitem__(self, rows: slice) -> "Expected":
        ids = None if self.ids is None else self.ids[rows]
        return Expected(self.logits[rows], self.log_sum_exp[rows], self.spread[rows], ids)


@dataclass(frozen=True)
class Reference:
    """Rows are numbered through the compared positions of all probes, in order."""

    fingerprint: str
    probes: tuple[Probe, ...]
    vocabulary: int
    expected: Callable[[int, int], Expected]
    decode: spelling.Decode
    continuation: spelling.Continuation
    # By layer: a sketch of its output for each row, and that output's largest magnitude.
    sketches: dict[str, torch.Tensor]
    peaks: dict[str, float]
    is_saved: bool = False
    # For a compressed package: the results of the model with that package's weights.
    quantised: "Reference | None" = None
    # Whatever must live as long as `expected` is in use.
    holds: object = None
    # Runs the same model on the same probes again. Saved results cannot.
    rerun: "Callable[[Steering], Reference] | None" = None


def run(
    source: Source, probes: tuple[Probe, ...], progress: Progress, model: Any = None, steering: Steering | None = None
) -> Reference:
    model = model or source.load()
    stack, batches = layers(model), list(_batches(probes))
    drawn: dict[str, dict[int, torch.Tensor]] = {}
    peaks: dict[str, float] = {}
    # For each row, the batch and the row of that batch's logits.
    places: dict[int, torch.Tensor] = {}
    outputs: list[torch.Tensor] = []

    def watch(path: str, batch: list[int], width: int) -> Callable[..., None]:
        def hook(module: Any, args: Any, result: Any) -> None:
            hidden = deferred.whole(next((x for x in tree_leaves(result) if torch.is_tensor(x)), torch.zeros(())))
            if hidden.shape[-3:-1] == (len(batch), width):
                peaks[path] = max(peaks.get(path, 0.0), sketches.peak(hidden))
                for member, number in enumerate(batch):
                    drawn.setdefault(path, {})[number] = sketches.sketch(hidden, member, list(probes[number].positions))
            progress("Running PyTorch", len(outputs) + (list(stack).index(path) + 1) / len(stack), len(batches))

        return hook

    def forward(batch: list[int], width: int, mode: AbstractContextManager[Any]) -> torch.Tensor:
        with mode, ExitStack() as hooks:
            if steering:
                hooks.enter_context(steering(model, batch, width))
            for path, layer in stack.items():
                hooks.enter_context(layer.register_forward_hook(watch(path, batch, width)))
            return _forward(model, [probes[number] for number in batch], width)

    mode: Callable[[], AbstractContextManager[Any]] = chunked_attention.Chunking
    for batch in batches:
        width = max(len(probes[number].ids) for number in batch)
        try:
            logits = forward(batch, width, mode())
        except chunked_attention.CannotChunk:
            mode = nullcontext
            logits = forward(batch, width, mode())
        for member, number in enumerate(batch):
            places[number] = torch.tensor([(len(outputs), member * width + at) for at in probes[number].positions])
        outputs.append(logits)
    where = torch.cat([places[number] for number in range(len(probes))])

    def expected(start: int, stop: int) -> Expected:
        batch, row = where[start:stop].T
        logits = torch.empty(len(row), outputs[0].shape[-1])
        for number in batch.unique().tolist():
            logits[batch == number] = deferred.rows(outputs[number], row[batch == number])
        return Expected(logits, logits.logsumexp(-1), logits.std(-1))

    complete = {path: parts for path, parts in drawn.items() if len(parts) == len(probes)}
    return Reference(
        source.fingerprint,
        probes,
        outputs[0].shape[-1],
        expected,
        spelling.single(source.tokenizer),
        spelling.continuation(source.tokenizer),
        {path: torch.cat([parts[number] for number in sorted(parts)]) for path, parts in complete.items()},
        peaks,
        rerun=lambda steering: run(source, probes, progress, model, steering),
    )


def _batches(probes: Sequence[Probe]) -> Iterator[list[int]]:
    """Each pass reads every weight, so probes of about one length share a pass."""
    batch: list[int] = []
    for number in sorted(range(len(probes)), key=lambda number: len(probes[number].ids)):
        width = len(probes[number].ids)
        padding = sum(width - len(probes[other].ids) for other in batch)
        if batch and ((len(batch) + 1) * width > _BATCH_TOKENS or padding > _BATCH_TOKENS // 8):
            yield batch
            batch = []
        batch.append(number)
    yield batch


@torch.no_grad()
def _forward(model: Any, probes: list[Probe], width: int) -> torch.Tensor:
    """Tokens that follow a probe's end cannot reach it, so they need no mask."""
    ids = torch.tensor([probe.ids + probe.ids[-1:] * (width - len(probe.ids)) for probe in probes])
    mask = torch.tensor([probe.mask or (1,) * width for probe in probes])
    try:
        return model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    except (Error, chunked_attention.CannotChunk):
        raise
    except Exception as error:
        raise ConversionError(f"transformers cannot run this model. {type(error).__name__}: {error}") from error
