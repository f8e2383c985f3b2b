"""Our lowerings, by family. Importing this package records them."""

from coreml_patches.ops import (
    activations,
    arithmetic,
    bitwise,
    comparisons,
    creation,
    gathers,
    layout,
    linear,
    norms,
    reductions,
    sizes,
    slices,
)

__all__ = [
    "activations",
    "arithmetic",
    "bitwise",
    "comparisons",
    "creation",
    "gathers",
    "layout",
    "linear",
    "norms",
    "reductions",
    "sizes",
    "slices",
]
