"""Normalisation. coremltools needs the gain and bias to be constants."""

from collections.abc import Sequence

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.dtypes import cast, dtype_of, is_constant, scalar
from coreml_patches.ops.shapes import Size
from coreml_patches.registry import lowers

aten = torch.ops.aten


@lowers(aten.layer_norm.default)
def layer_norm(
    node: Node,
    x: Var,
    shape: Sequence[Size],
    weight: Var | None = None,
    bias: Var | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Var:
    dtype = dtype_of(node)
    x, weight, bias = (None if value is None else cast(value, dtype) for value in (x, weight, bias))
    # MIL takes a bias only together with a gain.
    gamma = weight if weight is not None and is_constant(weight) else None
    beta = bias if gamma is not None and bias is not None and is_constant(bias) else None
    result = mb.layer_norm(x=x, axes=list(range(-len(shape), 0)), gamma=gamma, beta=beta, epsilon=scalar(eps, dtype))
    if weight is not gamma:
        result = mb.mul(x=result, y=weight)
    return result if bias is beta else mb.add(x=result, y=bias)
