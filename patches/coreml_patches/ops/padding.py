"""Padding. MIL's `pad` takes only floats and no negative amount, and coremltools passes it both."""

from collections.abc import Sequence

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.dtypes import Operand, cast, dtype_of, scalar
from coreml_patches.ops.gathers import movable, take
from coreml_patches.ops.shapes import Size, along, choose, counting, fx_shape, known, minus, plus, size_of, times
from coreml_patches.ops.slices import cut
from coreml_patches.registry import lowers

aten = torch.ops.aten


def spread(x: Var, axis: int, start: Size, step: int, size: Size, background: Var) -> Var:
    """`x` at `start`, `start + step`, ... of an axis of `size`, and `background` between. The rest is cut off."""
    offsets = minus(counting(size), start)
    nearest = offsets if step == 1 else mb.floor_div(x=offsets, y=step)
    sources = mb.minimum(x=mb.maximum(x=nearest, y=0), y=minus(size_of(x, axis), 1))
    is_source = mb.equal(x=times(sources, step), y=offsets)
    return choose(along(is_source, axis, x.rank), take(x, sources, axis), movable(background))


def _amounts(x: Var, pad: Sequence[Size]) -> dict[int, tuple[Size, Size]]:
    """PyTorch lists the last axis first."""
    return {x.rank - 1 - i: (known(pad[2 * i]), known(pad[2 * i + 1])) for i in range(len(pad) // 2)}


@lowers(aten.constant_pad_nd.default)
def constant_pad(node: Node, x: Var, pad: Sequence[Size], value: Operand = 0) -> Var:
    dtype = dtype_of(node)
    padding = [0] * (2 * x.rank)
    for axis, (before, after) in _amounts(x, pad).items():
        static = isinstance(before, int) and isinstance(after, int)
        if static and before >= 0 and after >= 0 and dtype.is_floating_point and not isinstance(value, Var):
            padding[2 * axis : 2 * axis + 2] = before, after
        elif static and before <= 0 and after <= 0:
            end = plus(size_of(x, axis), after) if after else None
            x = cut(x, axis, -before or None, end, length=fx_shape(node)[axis])
        else:
            traced = fx_shape(node)[axis]
            size = traced if isinstance(traced, int) else plus(size_of(x, axis), plus(before, after))
            x = spread(x, axis, before, 1, size, cast(value, dtype))
    return mb.pad(x=x, pad=padding, constant_val=scalar(value, dtype)) if any(padding) else x


_MODES: dict[object, str] = {
    aten.reflection_pad1d.default: "reflect",
    aten.reflection_pad2d.default: "reflect",
    aten.replication_pad1d.default: "replicate",
    aten.replication_pad2d.default: "replicate",
}


def fits_edge_pad(x: torch.Tensor, pad: Sequence[Size]) -> bool:
    return x.is_floating_point() and all(isinstance(amount, int) and amount >= 0 for amount in pad)


@lowers(*_MODES, when=fits_edge_pad)
def edge_pad(node: Node, x: Var, pad: Sequence[int]) -> Var:
    padding = [amount for _, amounts in sorted(_amounts(x, pad).items()) for amount in amounts]
    return mb.pad(x=x, pad=padding, mode=_MODES[node.target], constant_val=scalar(0, dtype_of(x)))
