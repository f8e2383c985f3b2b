"""What the gate and the commands know of a conversion's output, whichever back end wrote it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from convert_cli.package.metadata import Metadata

# A router's module, and the number of one of the `topk` calls within it. Some choose a group and then an expert.
Choice = tuple[str, int]


class Saved(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def bytes(self) -> int: ...

    @property
    def metadata(self) -> Metadata: ...


@dataclass(frozen=True)
class DecodedWeight:
    """A compressed weight as the saved program decodes it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # Gives its rows in order, a few megabytes at a time.
    pieces: Callable[[], Iterable[torch.Tensor]]
