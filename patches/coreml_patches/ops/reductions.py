"""Reductions, scans and orderings. coremltools drops `dtype`, and fails on bools, scalars and some negative axes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.dtypes import cast, dtype_of, numeric
from coreml_patches.ops.gathers import movable
from coreml_patches.ops.shapes import Size, flatten, known, reshape
from coreml_patches.ops.slices import cut
from coreml_patches.registry import lowers

aten = torch.ops.aten

Dims = int | Sequence[int] | None

_REDUCTIONS = {
    aten.sum.default: "reduce_sum",
    aten.sum.dim_IntList: "reduce_sum",
    aten.mean.default: "reduce_mean",
    aten.mean.dim: "reduce_mean",
    aten.prod.default: "reduce_prod",
    aten.prod.dim_int: "reduce_prod",
    aten.amax.default: "reduce_max",
    aten.amin.default: "reduce_min",
    aten.max.default: "reduce_max",
    aten.min.default: "reduce_min",
}


def _reduced(op: Callable[..., Var], x: Var, dim: Dims, keepdim: bool) -> Var:
    if x.rank == 0:
        return x
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return op(x=x, axes=sorted(axis % x.rank for axis in dims), keep_dims=keepdim)


def _accumulable(node: Node, x: Var) -> Var:
    return movable(cast(x, dtype_of(node)))


@lowers(*_REDUCTIONS)
def reduction(node: Node, x: Var, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Var:
    return _reduced(getattr(mb, _REDUCTIONS[node.target]), _accumulable(node, x), dim, keepdim)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(node: Node, x: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    truth = cast(x, torch.bool)
    return truth if dim == [] else _reduced(mb.reduce_max, cast(truth, torch.int32), dim, keepdim)


@lowers(aten.cumsum.default)
def cumsum(node: Node, x: Var, dim: int, dtype: Any = None) -> Var:
    return mb.cumsum(x=_accumulable(node, x), axis=dim % x.rank) if x.rank else x


@lowers(aten.argmax.default, aten.argmin.default)
def arg_extreme(node: Node, x: Var, dim: int | None = None, keepdim: bool = False) -> Var:
    if x.rank == 0:
        return cast(0, torch.int32)
    op = mb.reduce_argmax if node.target in (aten.argmax.default, aten.max.dim) else mb.reduce_argmin
    if dim is None:
        return reshape(op(x=flatten(movable(x)), axis=0, keep_dims=True), [1] * x.rank * keepdim)
    if x.rank == 1 and not keepdim:
        return reshape(op(x=movable(x), axis=0, keep_dims=True), [])
    return op(x=movable(x), axis=dim % x.rank, keep_dims=keepdim)


@lowers(aten.max.dim, aten.min.dim)
def extreme(node: Node, x: Var, dim: int, keepdim: bool = False) -> Sequence[Var]:
    op = mb.reduce_max if node.target == aten.max.dim else mb.reduce_min
    return _reduced(op, movable(x), dim, keepdim), arg_extreme(node, x, dim, keepdim)


@lowers(aten.sort.default, aten.sort.stable)
def sort(node: Node, x: Var, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Sequence[Var]:
    if x.rank == 0:
        return x, cast(0, torch.int32)
    x = cast(x, numeric(dtype_of(x)))
    order = mb.argsort(x=x, axis=dim % x.rank, ascending=not descending)
    return mb.gather_along_axis(x=x, indices=order, axis=dim % x.rank), order


@lowers(aten.topk.default)
def topk(node: Node, x: Var, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sequence[Var]:
    if x.rank == 0:
        return x, cast(0, torch.int32)
    if isinstance(known(k), Var):
        return [cut(part, dim % x.rank, None, k) for part in sort(node, x, dim, largest)]
    return mb.topk(x=movable(x), k=known(k), axis=dim % x.rank, ascending=not largest)
