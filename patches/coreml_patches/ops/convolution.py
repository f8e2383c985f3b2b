"""Convolution. With a computed weight MIL can neither dilate nor transpose, and it takes no computed bias."""

from collections.abc import Sequence

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from coremltools.converters.mil.mil.types.symbolic import is_symbolic
from torch.fx import Node

from coreml_patches.errors import Inexpressible, Limit
from coreml_patches.ops.arithmetic import operands
from coreml_patches.ops.dtypes import cast, dtype_of, is_constant
from coreml_patches.ops.padding import spread
from coreml_patches.ops.shapes import Size, along, known, minus, plus, product, reshape, size_of, sizes_of, times
from coreml_patches.registry import lowers

aten = torch.ops.aten


def _both_sides(padding: Sequence[int]) -> list[int]:
    return [amount for amount in padding for _ in range(2)]


def _reach(size: Size, step: int) -> Size:
    return plus(times(minus(size, 1), step), 1)


def _dilated(weight: Var, dilation: Sequence[int]) -> Var:
    for axis, step in enumerate(dilation, 2):
        if step != 1:
            weight = spread(weight, axis, 0, step, _reach(size_of(weight, axis), step), cast(0, dtype_of(weight)))
    return weight


def _mirrored(weight: Var, groups: int) -> Var:
    """The weight of the plain convolution that equals a transposed one."""
    inputs, outputs, *kernel = sizes_of(weight)
    per_group = inputs // groups if isinstance(inputs, int) else mb.floor_div(x=inputs, y=groups)
    swapped = mb.transpose(x=reshape(weight, [groups, per_group, outputs, product(kernel)]), perm=[0, 2, 1, 3])
    return reshape(mb.reverse(x=swapped, axes=[3]), [times(outputs, groups), per_group, *kernel])


@lowers(aten.convolution.default)
def convolution(
    node: Node,
    x: Var,
    weight: Var,
    bias: Var | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Var:
    if not dtype_of(node).is_floating_point:
        raise Inexpressible(Limit.WIDE, f"{node.name} convolves integers, and MIL convolves only floats")
    stride, padding, dilation, output_padding = (
        [known(value) for value in values] * (x.rank - 2 if len(values) == 1 else 1)
        for values in (stride, padding, dilation, output_padding)
    )
    groups = known(groups)
    if any(isinstance(value, Var) for value in (*stride, *padding, *dilation, groups)):
        raise Inexpressible(Limit.CONSTANT, f"the stride, padding, dilation or groups of {node.name}")
    x, weight = operands(node, x, weight)
    bias = None if bias is None else cast(bias, dtype_of(node))
    # coremltools reads the value of a transposed convolution's bias.
    fused = bias if bias is not None and is_constant(bias) and (bias.val is not None or not transposed) else None
    shared = {"bias": fused, "groups": groups, "pad_type": "custom"}

    if (
        transposed
        and is_constant(weight)
        and all(extra <= pad for extra, pad in zip(output_padding, padding, strict=True))
    ):
        crops = [crop for pad, extra in zip(padding, output_padding, strict=True) for crop in (pad, pad - extra)]
        result = mb.conv_transpose(x=x, weight=weight, strides=stride, pad=crops, dilations=dilation, **shared)
    else:
        if transposed:
            for i, step in enumerate(stride):
                margin = minus(_reach(size_of(weight, i + 2), dilation[i]), 1 + padding[i])
                size = plus(plus(_reach(size_of(x, i + 2), step), times(margin, 2)), output_padding[i])
                x = spread(x, i + 2, margin, step, size, cast(0, dtype_of(x)))
            weight, stride, padding = _mirrored(weight, groups), [1] * len(stride), [0] * len(stride)
        if not is_constant(weight):
            weight, dilation = _dilated(weight, dilation), [1] * len(dilation)
        sizes = zip(x.shape[2:], weight.shape[2:], strict=True)
        if any(is_symbolic(kernel) and not is_symbolic(size) for size, kernel in sizes):
            raise Inexpressible(Limit.CONSTANT, f"the size of the kernel of {node.name}, on an input of fixed size")
        result = mb.conv(x=x, weight=weight, strides=stride, pad=_both_sides(padding), dilations=dilation, **shared)
    return result if bias is fused else mb.add(x=result, y=along(bias, 1, result.rank))
