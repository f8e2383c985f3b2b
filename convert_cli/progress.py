"""The one callback through which stages tell how far they are."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, stage: str, done: float = 0, total: float | None = None) -> None:
        """`stage` is under way, and any earlier one is over."""


def silent(stage: str, done: float = 0, total: float | None = None) -> None:
    """The callback of a caller that shows no progress."""
