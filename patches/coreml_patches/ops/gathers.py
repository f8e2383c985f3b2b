"""Reads by index. From iOS 17 MIL's gathers take no negative index, and none takes bools."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coreml_patches.ops.dtypes import cast, dtype_of, numeric
from coreml_patches.ops.shapes import choose, flatten, fx_shape, product, reshape, size_of, times, transpose, with_rank
from coreml_patches.ops.slices import cut
from coreml_patches.registry import lowers
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten

_KEEP_VALUES = (
    aten.reshape,
    aten.view,
    aten.unsqueeze,
    aten.squeeze,
    aten.expand,
    aten.slice,
    aten.select,
    aten.permute,
)


def _never_negative(value: Any) -> bool:
    if not isinstance(value, Node):
        return bool(value >= 0)
    if isinstance(value.meta["val"], int | torch.SymInt):
        return statically_known_true(value.meta["val"] >= 0)
    if is_call(value, *_KEEP_VALUES):
        return _never_negative(value.args[0])
    if is_call(value, aten.arange, aten.add, aten.mul):
        return "alpha" not in value.kwargs and all(map(_never_negative, value.args))
    if is_call(value, operator.getitem):
        return bool(value.args[1] == 1) and is_call(value.args[0], aten.topk, aten.sort, aten.max, aten.min)
    return is_call(value, aten.argmax, aten.argmin)


def movable(x: Var) -> Var:
    return cast(x, numeric(dtype_of(x)))


def take(x: Var, indices: Var, axis: int) -> Var:
    return mb.gather(x=movable(x), indices=cast(indices, torch.int32), axis=axis)


@lowers(aten.embedding.default)
def embedding(node: Node, weight: Var, indices: Var, *training_options: Any, **more: Any) -> Var:
    return take(weight, indices, 0)


@lowers(aten.index_select.default)
def index_select(node: Node, x: Var, dim: int, index: Var) -> Var:
    return take(x, flatten(index), dim % x.rank) if x.rank else x


def trim_to_index(x: Var, traced: Any, index: Var, traced_index: Any, skip: int | None) -> Var:
    """PyTorch lets an index be smaller than the tensor that it goes with. MIL does not."""
    for axis, (own, wanted) in enumerate(zip(fx_shape(traced), fx_shape(traced_index), strict=False)):
        if axis != skip and not statically_known_true(own == wanted):
            x = cut(x, axis, None, size_of(index, axis), length=wanted)
    return x


@lowers(aten.gather.default)
def gather(node: Node, x: Var, dim: int, index: Var, sparse_grad: bool = False) -> Var:
    x, indices = with_rank(movable(x), 1), with_rank(index, 1)
    x = trim_to_index(x, node.args[0], indices, node.args[2], skip=dim % x.rank)
    result = mb.gather_along_axis(x=x, indices=indices, axis=dim % x.rank)
    return result if index.rank else reshape(result, [])


@dataclass(frozen=True)
class Lookup:
    """Advanced indexing as one index along one axis."""

    ordered: Var  # the tensor with its indexed axes next to each other
    order: list[int]  # the permutation that made it
    merged: Var  # `ordered` with those axes as one
    axis: int
    index: Var


def lookup(node: Node, x: Var, indices: Sequence[Var | None]) -> Lookup:
    positions: dict[int, Var] = {}
    axis = 0
    for index, traced in zip(indices, argument(node, "indices"), strict=True):
        if index is None:
            axis += 1
        elif dtype_of(traced) in (torch.bool, torch.uint8):
            found = mb.non_zero(x=cast(index, torch.int32))
            for column in range(index.rank):
                positions[axis] = flatten(cut(found, 1, column, column + 1))
                axis += 1
        else:
            if not _never_negative(traced):
                index = choose(mb.less(x=index, y=0), mb.add(x=index, y=size_of(x, axis)), index)
            positions[axis] = index
            axis += 1

    axes = list(positions)
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    order = list(range(x.rank)) if adjacent else axes + [other for other in range(x.rank) if other not in axes]
    ordered, first = transpose(x, order), axes[0] if adjacent else 0
    if len(axes) == 1:
        return Lookup(ordered, order, ordered, first, positions[first])

    sizes = [size_of(ordered, other) for other in range(x.rank)]
    after = first + len(axes)
    flat = positions[axes[0]]
    for indexed, size in zip(axes[1:], sizes[first + 1 : after], strict=True):
        flat = mb.add(x=times(flat, size), y=positions[indexed])
    merged = reshape(ordered, [*sizes[:first], product(sizes[first:after]), *sizes[after:]])
    return Lookup(ordered, order, merged, first, flat)


@lowers(aten.index.Tensor)
def index(node: Node, x: Var, indices: Sequence[Var | None]) -> Var:
    found = lookup(node, x, indices)
    return take(found.merged, found.index, found.axis)
