"""Comparisons and choices. coremltools rounds a scalar to the tensor's dtype, and lacks most overloads of `where`."""

import operator

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.dtypes import Operand, cast, common_dtype, dtype_of, numeric
from coreml_patches.ops.shapes import choose
from coreml_patches.registry import lowers

aten = torch.ops.aten

_NAMES = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS = {
    target: mil_name
    for name, mil_name in _NAMES.items()
    for target in (getattr(aten, name).Tensor, getattr(aten, name).Scalar, getattr(operator, name))
}


@lowers(*_COMPARISONS)
def compare(node: Node, a: Operand, b: Operand) -> Var:
    dtype = numeric(common_dtype(*node.args))
    return getattr(mb, _COMPARISONS[node.target])(x=cast(a, dtype), y=cast(b, dtype))


@lowers(aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar, torch.sym_ite)
def where(node: Node, condition: Var, a: Operand, b: Operand) -> Var:
    return choose(cast(condition, torch.bool), cast(a, dtype_of(node)), cast(b, dtype_of(node)))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(node: Node, x: Var, mask: Var, value: Operand) -> Var:
    return where(node, mask, value, x)
