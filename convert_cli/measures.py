"""A figure that a task's gate measures on each probe, such as a cosine, with its name and its limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Measure:
    # The key in a JSON report. With spaces for its underscores, it heads a column.
    name: str
    # An error is perfect at 0. A similarity and a share are perfect at 1.
    kind: Literal["error", "similarity", "share"]
    # None for a figure that is only reported.
    limit: float | None = None
    # The gate's option that sets the limit.
    option: str | None = None

    @property
    def heading(self) -> str:
        return self.name.replace("_", " ")

    def error(self, value: float) -> float:
        """How far a value is from perfect."""
        return value if self.kind == "error" else 1 - value

    def allows(self, value: float) -> bool:
        """A NaN meets no limit."""
        return self.limit is None or (value <= self.limit if self.kind == "error" else value >= self.limit)

    def breach(self, value: float) -> str:
        """Why a value that the limit does not allow fails."""
        digits = 9 if self.kind == "similarity" else 3
        side = "over" if self.kind == "error" else "under"
        return f"{self.heading} {value:.{digits}g} is {side} the limit of {self.limit:.9g}"

    def total(self, values: Sequence[float]) -> float:
        """The figure for a whole package: the mean of a share, and otherwise the worst probe's."""
        if any(map(math.isnan, values)):
            return math.nan
        return sum(values) / len(values) if self.kind == "share" else max(values, key=self.error)
