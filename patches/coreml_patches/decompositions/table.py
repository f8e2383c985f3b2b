"""Which ops stay whole and which are decomposed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

aten = torch.ops.aten

# PyTorch would decompose these, but MIL has each as one op.
WHOLE = (
    aten.linear.default,
    aten.matmul.default,
    aten.layer_norm.default,
    aten.softmax.int,
    aten.silu.default,
)


@functools.cache
def table() -> Mapping[Any, Callable[..., Any]]:
    decompositions = torch.export.default_decompositions().materialize()
    for op in WHOLE:
        del decompositions[op]
    return decompositions
