"""A package's interface as data. A task declares it, and the back end builds and describes a package from it."""

from collections.abc import Mapping
from dataclasses import dataclass

# States whose length is not a multiple of this have failed to load (apple/coremltools#2631).
STATE_ALIGNMENT = 32
# The longest axis that the Neural Engine is reported to take (ANEMLL, anemll/models/llama_model.py).
LONGEST_AXIS = 16_384


@dataclass(frozen=True)
class Input:
    dtype: str
    # A flexible size is given as its least and its greatest value.
    shape: tuple[int | tuple[int, int], ...]
    # If the flexible size takes only a few values, these are they.
    lengths: tuple[int, ...] = ()


@dataclass(frozen=True)
class CacheLayout:
    # No call writes past this many positions.
    positions: int

    @property
    def aligned_positions(self) -> int:
        return -(-self.positions // STATE_ALIGNMENT) * STATE_ALIGNMENT


@dataclass(frozen=True)
class Interface:
    # Each function's inputs, in the order in which its step takes them. The first function is the default one.
    functions: Mapping[str, Mapping[str, Input]]
    output: str
    # None for a package without states.
    cache: CacheLayout | None = None
    # Whether the package gets the form that the Neural Engine wants. It needs fixed shapes, and its caller holds any
    # cache.
    for_neural_engine: bool = False

    @property
    def default_function(self) -> str:
        return next(iter(self.functions))
