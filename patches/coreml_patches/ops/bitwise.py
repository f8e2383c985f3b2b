"""Logical and bitwise ops. MIL has only the logical ones, so integers are taken apart into bits."""

import operator
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.dtypes import Operand, cast, dtype_of
from coreml_patches.ops.shapes import broadcast_like, reshape, sizes_of
from coreml_patches.registry import lowers

aten = torch.ops.aten

KINDS = ("and", "or", "xor")

_LOGICAL = {getattr(aten, f"logical_{kind}").default: kind for kind in KINDS}
_BITWISE: dict[Any, str] = {
    getattr(getattr(aten, name), overload): kind
    for kind in KINDS
    for name in (f"bitwise_{kind}", f"bitwise_{kind}_", f"__{kind}__", f"__i{kind}__")
    for overload in ("Tensor", "Scalar")
}
_BITWISE |= {getattr(aten, f"bitwise_{kind}").Scalar_Tensor: kind for kind in KINDS}
_BITWISE |= {operator.and_: "and", operator.or_: "or", operator.xor: "xor"}

_PLACES = np.array([1 << bit for bit in range(31)], np.int32)


def _low_bits(x: Var) -> Var:
    """The 31 bits below the sign, one row for each element. Division that rounds down is an arithmetic shift."""
    shifted = mb.floor_div(x=reshape(x, [-1, 1]), y=_PLACES)
    return mb.sub(x=shifted, y=mb.mul(x=mb.floor_div(x=shifted, y=2), y=2))


def _integer_and(x: Var, y: Var) -> Var:
    x, y = broadcast_like(x, y), broadcast_like(y, x)
    low = mb.reduce_sum(x=mb.mul(x=mb.mul(x=_low_bits(x), y=_low_bits(y)), y=_PLACES), axes=[1])
    negative = cast(mb.less(x=mb.maximum(x=x, y=y), y=0), torch.int32)
    return mb.add(x=reshape(low, sizes_of(x)), y=mb.mul(x=negative, y=np.int32(-(1 << 31))))


def combine(kind: str, a: Operand, b: Operand, dtype: torch.dtype) -> Var:
    x, y = cast(a, dtype), cast(b, dtype)
    if dtype == torch.bool:
        return getattr(mb, f"logical_{kind}")(x=x, y=y)
    both = _integer_and(x, y)
    if kind == "and":
        return both
    # Terms that share no bit cannot overflow.
    return mb.add(x=mb.sub(x=x, y=both), y=y if kind == "or" else mb.sub(x=y, y=both))


@lowers(*_LOGICAL)
def logical(node: Node, a: Var, b: Var) -> Var:
    return combine(_LOGICAL[node.target], a, b, torch.bool)


@lowers(*_BITWISE)
def bitwise(node: Node, a: Operand, b: Operand) -> Var:
    return combine(_BITWISE[node.target], a, b, dtype_of(node))


def invert(x: Var) -> Var:
    return mb.logical_not(x=x) if dtype_of(x) == torch.bool else mb.sub(x=-1, y=x)


@lowers(aten.bitwise_not.default, aten.bitwise_not_.default, aten.logical_not.default, torch.sym_not, operator.not_)
def negation(node: Node, x: Var) -> Var:
    return invert(cast(x, dtype_of(node)))
