"""A probe is a text that the gate feeds both PyTorch and a package, with the positions at which it compares them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# Apple's Llama 3.1 article, swift-transformers, and an app that drives a static package.
Caller = Literal["apple", "swift", "static"]

# A built-in probe that is longer than this is compared at about this many positions.
COMPARED = 128


@dataclass(frozen=True)
class Gap:
    """Positions of the context that get no token. The cache there repeats the `period` positions before them."""

    # The index among a probe's tokens of the one that follows, which begins a call.
    before: int
    count: int
    period: int


@dataclass(frozen=True)
class Probe:
    name: str
    ids: tuple[int, ...]
    # The positions that are compared, ending with the last real token's.
    positions: tuple[int, ...]
    # A fixed-length package gets a mask, and a stateful one a caller.
    mask: tuple[int, ...] | None = None
    caller: Caller | None = None
    # The position after each call. Without these there is one call.
    stops: tuple[int, ...] = ()
    # The line of the user's file that it comes from. A built-in probe has none.
    line: int | None = None
    # What reports show as the prompt. Only a probe that has this gets a reply.
    prompt: str | None = None
    # The position of the prompt's last token, once PyTorch's reply follows it in `ids`.
    reply_start: int | None = None
    gaps: tuple[Gap, ...] = ()
    # From a tensor of its ids, what else PyTorch's model is given, such as images. Such a probe is run alone.
    other_inputs: Callable[[Any], dict[str, Any]] | None = field(default=None, compare=False)
    # The relative error with which those inputs reach the package, from another package that ran before it.
    input_error: float = 0.0

    def place(self, index: int) -> int:
        """The position in the context of one of `ids`."""
        return index + sum(gap.count for gap in self.gaps if gap.before <= index)

    def gap_before(self, index: int) -> Gap | None:
        return next((gap for gap in self.gaps if gap.before == index), None)

    @property
    def prompt_positions(self) -> tuple[int, ...]:
        return tuple(at for at in self.positions if self.reply_start is None or at <= self.reply_start)

    def call_spans(self) -> list[tuple[int, int]]:
        """The tokens that each call takes. A package without states takes them all again."""
        spans = itertools.pairwise((0, *(self.stops or [len(self.ids)])))
        return [(start if self.caller else 0, stop) for start, stop in spans]

    def rows(self) -> list[list[int]]:
        """For each call, the compared positions that it is the first to reach, counted from its first token."""
        spans = self.call_spans()
        reached = [0, *(stop for _, stop in spans)]
        return [
            [position - start for position in self.positions if before <= position < stop]
            for before, (start, stop) in zip(reached, spans, strict=False)
        ]

    def next_ids(self) -> list[int]:
        """The token that follows each compared position, or -1 from the prompt's last token on."""
        following = [self.ids[position + 1] for position in self.prompt_positions[:-1]]
        return following + [-1] * (len(self.positions) - len(following))


@dataclass(frozen=True)
class ProbeText:
    """What a task makes its own probes from."""

    # The tokens of four passages, each as long as the package holds.
    passages: Sequence[Sequence[int]]
    pad: int
    # The model's sliding windows from the narrowest on, and transformers' names for its kinds of layer.
    windows: Sequence[int]
    layer_types: frozenset[str]

    def sample(self, count: int) -> list[int]:
        """The positions to compare in a probe: both ends, the edge of each window, and an even spread between."""
        if count <= COMPARED:
            return list(range(count))
        edges = (position for window in self.windows for position in range(window - 4, window + 12))
        chosen = {*range(16), *range(0, count, count // 32), *edges, *range(count - 64, count)}
        return sorted(position for position in chosen if 0 <= position < count)


def first_rows(probes: Sequence[Probe]) -> list[int]:
    """Rows are numbered through the compared positions of all probes, in order. This is where each probe's begin."""
    return [0, *itertools.accumulate(len(probe.positions) for probe in probes[:-1])]


def prompt_rows(probes: Sequence[Probe]) -> list[range]:
    """Each probe's rows, without those that are in a reply."""
    starts = zip(first_rows(probes), probes, strict=True)
    return [range(start, start + len(probe.prompt_positions)) for start, probe in starts]


def reply_rows(probes: Sequence[Probe]) -> dict[Probe, range]:
    """For each probe that has a reply, the rows that predict its tokens."""
    return {
        probe: range(start + len(probe.prompt_positions) - 1, start + len(probe.positions))
        for start, probe in zip(first_rows(probes), probes, strict=True)
        if probe.reply_start is not None
    }
