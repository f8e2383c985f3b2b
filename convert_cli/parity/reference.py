"""Runs the probes through the unpatched transformers model in fp32, with its weights read as they are used."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from convert_cli.errors import ConversionError, Error
from convert_cli.parity import chunked_attention, sketches, skipping, spelling
from convert_cli.progress import Progress
from convert_cli.source import deferred
from convert_cli.source.model import Source, layers
from convert_cli.tasks.probes import Probe
from convert_cli.torch_internals import tree_leaves

_BATCH_TOKENS = 2560

# From the model, the numbers of some probes and the span of their tokens, what is in force during that pass.
Steering = Callable[[Any, list[int], range], AbstractContextManager[Any]]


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
    stack, passes = layers(model), list(_passes(probes))
    # Both are keyed by the number of a probe and the first token of a pass. A place is a pass and a row of its logits.
    drawn: dict[str, dict[tuple[int, int], torch.Tensor]] = {}
    places: dict[tuple[int, int], list[tuple[int, int]]] = {}
    peaks: dict[str, float] = {}
    outputs: list[torch.Tensor] = []

    def compared(number: int, span: range) -> list[int]:
        return [at - span.start for at in probes[number].positions if at in span]

    def watch(path: str, batch: list[int], span: range) -> Callable[..., None]:
        def hook(module: Any, args: Any, result: Any) -> None:
            hidden = deferred.whole(next((x for x in tree_leaves(result) if torch.is_tensor(x)), torch.zeros(())))
            if hidden.shape[-3:-1] == (len(batch), len(span)):
                peaks[path] = max(peaks.get(path, 0.0), sketches.peak(hidden))
                for member, number in enumerate(batch):
                    sketch = sketches.sketch(hidden, member, compared(number, span))
                    drawn.setdefault(path, {})[number, span.start] = sketch
            progress("Running PyTorch", len(outputs) + (list(stack).index(path) + 1) / len(stack), len(passes))

        return hook

    def forward(batch: list[int], span: range, cache: Any, mode: AbstractContextManager[Any]) -> Any:
        with mode, ExitStack() as hooks:
            if steering:
                hooks.enter_context(steering(model, batch, span))
            for path, layer in stack.items():
                hooks.enter_context(layer.register_forward_hook(watch(path, batch, span)))
            return _forward(model, [probes[number] for number in batch], span, cache)

    mode: Callable[[], AbstractContextManager[Any]] = chunked_attention.Chunking
    cache = None
    for batch, span in passes:
        try:
            result = forward(batch, span, cache, mode())
        except chunked_attention.CannotChunk:
            mode = nullcontext
            result = forward(batch, span, cache, mode())
        for member, number in enumerate(batch):
            places[number, span.start] = [(len(outputs), member * len(span) + at) for at in compared(number, span)]
        outputs.append(result.logits)
        cache = result.get("past_key_values")
    where = torch.tensor([place for key in sorted(places) for place in places[key]])

    def expected(start: int, stop: int) -> Expected:
        batch, row = where[start:stop].T
        logits = torch.empty(len(row), outputs[0].shape[-1])
        for number in batch.unique().tolist():
            logits[batch == number] = deferred.rows(outputs[number], row[batch == number])
        return Expected(logits, logits.logsumexp(-1), logits.std(-1))

    complete = {path: parts for path, parts in drawn.items() if len(parts) == len(places)}
    return Reference(
        source.fingerprint,
        probes,
        outputs[0].shape[-1],
        expected,
        spelling.single(source.tokenizer),
        spelling.continuation(source.tokenizer),
        {path: torch.cat([parts[key] for key in sorted(parts)]) for path, parts in complete.items()},
        peaks,
        rerun=lambda steering: run(source, probes, progress, model, steering),
    )


def _passes(probes: Sequence[Probe]) -> Iterator[tuple[list[int], range]]:
    """Each pass reads every weight, so probes of about one length share one. A probe with gaps takes several."""
    batch: list[int] = []
    for number in sorted(range(len(probes)), key=lambda number: len(probes[number].ids)):
        width = len(probes[number].ids)
        gaps = [gap.before for gap in probes[number].gaps]
        if gaps or probes[number].other_inputs:
            yield from (([number], range(*span)) for span in itertools.pairwise((0, *gaps, width)))
            continue
        padding = sum(width - len(probes[other].ids) for other in batch)
        if batch and ((len(batch) + 1) * width > _BATCH_TOKENS or padding > _BATCH_TOKENS // 8):
            yield batch, range(len(probes[batch[-1]].ids))
            batch = []
        batch.append(number)
    if batch:
        yield batch, range(len(probes[batch[-1]].ids))


@torch.no_grad()
def _forward(model: Any, probes: list[Probe], span: range, cache: Any) -> Any:
    """Tokens that follow a probe's end cannot reach it, so they need no mask. `cache` is from the pass before."""
    width, first = span.stop, probes[0]
    ids = torch.tensor([probe.ids + probe.ids[-1:] * (width - len(probe.ids)) for probe in probes])[:, span]
    mask = torch.tensor([probe.mask or (1,) * (probe.place(width - 1) + 1) for probe in probes])
    try:
        if gap := first.gap_before(span.start):
            skipping.skip(cache, gap)
            return model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        more = first.other_inputs(ids) if first.other_inputs else {}
        return model(input_ids=ids, attention_mask=mask, use_cache=bool(first.gaps), **more)
    except (Error, chunked_attention.CannotChunk):
        raise
    except Exception as error:
        raise ConversionError(f"transformers cannot run this model. {type(error).__name__}: {error}") from error
