"""Slices along one axis. coremltools mishandles bounds that are computed, negative or out of range."""

from collections.abc import Sequence
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from coremltools.converters.mil.mil.types.symbolic import is_symbolic
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coreml_patches.errors import Inexpressible, Limit
from coreml_patches.limits import is_empty
from coreml_patches.ops.dtypes import INT32, cast, dtype_of, numeric
from coreml_patches.ops.shapes import Size, fx_shape, known, pack, plus, size_of
from coreml_patches.registry import lowers
from coreml_patches.rewriting import argument

aten = torch.ops.aten


def _at(x: Var, axis: int, value: Any, elsewhere: Any) -> list[Any]:
    return [value if other == axis else elsewhere for other in range(x.rank)]


def region(x: Var, axis: int, start: Size | None, end: Size | None, step: int) -> dict[str, Any]:
    """The inputs by which `slice_by_index` and `slice_update` name a slice."""
    if isinstance(step, Var):
        raise Inexpressible(Limit.CONSTANT, "the step of a slice")
    return {
        "begin": pack(_at(x, axis, 0 if start is None else start, 0)),
        "end": pack(_at(x, axis, 0 if end is None else end, 0)),
        "stride": _at(x, axis, step, 1),
        "begin_mask": _at(x, axis, start is None, True),
        "end_mask": _at(x, axis, end is None, True),
    }


def cut(x: Var, axis: int, start: Size | None, end: Size | None, step: int = 1, length: object = None) -> Var:
    """`x[start:end:step]` along `axis`, for bounds within it. A static `length` becomes part of the result's type."""
    if start is None and end is None and step == 1:
        return x
    inferable = not (is_symbolic(x.shape[axis]) or isinstance(start, Var) or isinstance(end, Var))
    if isinstance(length, int) and isinstance(step, int) and not inferable:
        span = (length - 1) * step + 1
        x = mb.slice_by_size(
            x=x, begin=pack(_at(x, axis, 0 if start is None else start, 0)), size=_at(x, axis, span, -1)
        )
        return cut(x, axis, None, None, step)
    return mb.slice_by_index(x=x, **region(x, axis, start, end, step))


def _traced(value: Any) -> Any:
    return value.meta["val"] if isinstance(value, Node) else value


def position(x: Var, axis: int, bound: Size, traced: Any, extent: Any) -> Size:
    """A Python slice bound as a position in [0, size]. What tracing proved of it and of the size saves ops."""
    bound = known(bound)
    if isinstance(bound, int):
        if not is_symbolic(x.shape[axis]):
            return slice(bound, None).indices(x.shape[axis])[0]
        bound = traced = max(-INT32.max, min(bound, INT32.max))
    if statically_known_true(traced >= 0):
        return bound if statically_known_true(traced <= extent) else mb.minimum(x=bound, y=size_of(x, axis))
    size = size_of(x, axis)
    from_end = plus(size, bound)
    if not statically_known_true(traced + extent >= 0):
        from_end = mb.maximum(x=from_end, y=0)
    if statically_known_true(traced < 0):
        return from_end
    return mb.select(cond=mb.less(x=bound, y=0), a=from_end, b=mb.minimum(x=bound, y=size))


def bounds(node: Node, x: Var, axis: int, start: Size | None, end: Size | None) -> tuple[Size | None, Size | None]:
    """The positions of the node's `start` and `end`, with None for either end of the axis."""
    extent = fx_shape(node.args[0])[axis]
    first, last = _traced(argument(node, "start")), _traced(argument(node, "end"))
    from_start = start is None or statically_known_true(first == 0)
    to_end = end is None or (isinstance(last, int) and last >= INT32.max) or statically_known_true(last >= extent)
    return (
        None if from_start else position(x, axis, start, first, extent),
        None if to_end else position(x, axis, end, last, extent),
    )


@lowers(aten.slice.Tensor)
def slice_(node: Node, x: Var, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1) -> Var:
    axis = dim % x.rank
    return cut(x, axis, *bounds(node, x, axis, start, end), step, fx_shape(node)[axis])


@lowers(aten.select.int)
def select(node: Node, x: Var, dim: int, index: Size) -> Var:
    axis = dim % x.rank
    index = known(index)
    if isinstance(index, int) and not is_symbolic(x.shape[axis]):
        index %= x.shape[axis]
    # coremltools cannot fold a slice of fp16 or bool down to a scalar.
    source = cast(x, torch.float32 if dtype_of(x) == torch.float16 else numeric(dtype_of(x))) if x.rank == 1 else x
    return mb.slice_by_index(
        x=source,
        begin=pack(_at(x, axis, index, 0)),
        end=[0] * x.rank,
        begin_mask=_at(x, axis, False, True),
        end_mask=[True] * x.rank,
        squeeze_mask=_at(x, axis, True, False),
    )


@lowers(aten.split_with_sizes.default)
def split_with_sizes(node: Node, x: Var, sizes: Sequence[Size], dim: int = 0) -> Sequence[Var | None]:
    axis = dim % x.rank
    sizes = [known(size) for size in sizes]
    if len(sizes) > 1 and all(isinstance(size, int) and size > 0 for size in sizes):
        return mb.split(x=x, split_sizes=sizes, axis=axis)
    parts: list[Var | None] = []
    start: Size = 0
    for size, traced in zip(sizes, node.meta["val"], strict=True):
        end = plus(start, size)
        parts.append(None if is_empty(traced) else cut(x, axis, start, end, length=traced.shape[axis]))
        start = end
    return parts
