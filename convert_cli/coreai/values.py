"""Builds small pieces of a Core AI program, and the arithmetic on its flexible sizes."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from convert_cli.coreai.internals import ir, ops

# MLIR's values, types and ops come without type annotations.
Value: TypeAlias = Any
Op: TypeAlias = Any
Size: TypeAlias = Any

END = 2**31 - 1
FLEXIBLE = ir.ShapedType.get_dynamic_size()
DTYPES = {"f16": np.float16, "f32": np.float32, "si32": np.int32, "i1": np.bool_}


def tensor_type(shape: Sequence[Size], element: str) -> Any:
    return ir.RankedTensorType.get(
        [n if isinstance(n, int) and n >= 0 else FLEXIBLE for n in shape], ir.Type.parse(element)
    )


def element(x: Value) -> str:
    return str(x.type.element_type)


def cast(x: Value, to: str) -> Value:
    return x if element(x) == to else ops.cast(x, tensor_type(x.type.shape, to))


def number(value: float, like: Value) -> Value:
    return ops.constant(np.array(value, DTYPES[element(like)]))


def size(x: Value, axis: int) -> Size:
    axis %= x.type.rank
    if (known := x.type.shape[axis]) >= 0:
        return known
    return ops.slice_(cast(ops.get_shape(x), "si32"), [axis], [axis + 1], [1])


def shape(x: Value) -> list[Size]:
    return [size(x, axis) for axis in range(x.type.rank)]


def vector(sizes: Sequence[Size]) -> Value:
    if all(isinstance(n, int) for n in sizes):
        return ops.constant(np.array(sizes, np.int32))
    return ops.concat(0, [[n] if isinstance(n, int) else n for n in sizes])


def reshape(x: Value, sizes: Sequence[Size]) -> Value:
    return ops.ReshapeOp(x, vector(sizes), results=[tensor_type(sizes, element(x))]).result


def transpose(x: Value, *axes: int) -> Value:
    """Without `axes`, the last two change places."""
    *others, rows, columns = range(x.type.rank)
    return ops.transpose(x, np.array(axes or (*others, columns, rows), np.uint32))


def part(x: Value, begin: Sequence[Size], end: Sequence[Size], sizes: Sequence[Size | None]) -> Value:
    """`sizes` is the result's shape, as far as it is known."""
    strides = vector([1] * x.type.rank)
    return ops.SliceOp(x, vector(begin), vector(end), strides, results=[tensor_type(sizes, element(x))]).result


def columns(x: Value, begin: int, end: int) -> Value:
    *outer, width = x.type.shape
    if end - begin == width:
        return x
    return part(x, [0] * len(outer) + [begin], [END] * len(outer) + [end], [*outer, end - begin])


def updated(x: Value, begin: Sequence[Size], end: Sequence[Size], new: Value) -> Value:
    return ops.slice_update(x, vector(begin), vector(end), vector([1] * x.type.rank), new)


def resource(name: str, kind: Any, buffer: Any) -> Value:
    """A constant whose bytes are a blob."""
    return ops.ConstantOp(value=ir.DenseResourceElementsAttr.get_from_buffer(buffer, name, kind, alignment=16)).result


def walk(op: Op) -> Iterator[Op]:
    """The op, and those in its loops or in its body."""
    yield op
    for block in (block for region in op.regions for block in region.blocks):
        for inner in list(block.operations):
            yield from walk(inner.operation)
