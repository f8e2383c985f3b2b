"""A call to a package, and what any runtime must be able to do with one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

Feed = Mapping[str, np.ndarray]

# Takes a value of the program: the number of the run, the number of the call within it, and the tensor.
Watcher = Callable[[int, int, torch.Tensor], None]


@dataclass(frozen=True)
class Repetition:
    """Asks the simulator to fill these positions of the cache by repeating the `period` positions before them."""

    positions: range
    period: int


@dataclass(frozen=True)
class Call:
    """One prediction, and the rows of its main output (positions within the call) that the caller wants."""

    feed: Feed
    rows: Sequence[int]
    # None is the package's default function.
    function: str | None = None
    # It is done before the call.
    repetition: Repetition | None = None

    @property
    def tokens(self) -> int:
        """The token ids are the first input."""
        return next(iter(self.feed.values())).size


# Calls that follow each other on one set of states, which start as zeros.
Run = Sequence[Call]


@dataclass(frozen=True)
class NonFinite:
    """The first op that made an infinity or a NaN out of finite values, or that read one from a weight."""

    run: int
    op: str
    output: str
    is_nan: bool


class Session(Protocol):
    """One set of states."""

    def predict(self, feed: Feed, function: str | None = None) -> dict[str, np.ndarray]: ...


class Runtime(Protocol):
    name: str

    def start(self) -> Session: ...

    def output_rows(
        self,
        runs: Sequence[Run],
        watchers: Mapping[str, Watcher] | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> Iterator[torch.Tensor]:
        """The wanted rows of all calls in order, as fp32 pieces `[rows, width]` of bounded size.

        `watchers` are keyed by the names of the program's values, and have all been called before the first
        piece; a runtime that cannot see inside the program calls none. `advance` takes the fraction done.
        """

    def first_non_finite(self, runs: Sequence[Run]) -> NonFinite | None:
        """None also from a runtime that cannot see inside the program."""
