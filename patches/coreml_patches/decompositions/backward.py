"""Gradients that PyTorch computes only in its kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coreml_patches.ops.images import Ints, per_axis

aten = torch.ops.aten


def max_pool(gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    indices = settings[-1]
    planes = x.new_zeros(*x.shape[:-2], math.prod(x.shape[-2:]))
    return planes.scatter_add(-1, indices.flatten(-2), gradient.flatten(-2)).view(x.shape)


def _window(x: Tensor, starts: Ints, sizes: Ints) -> Tensor:
    """`sizes` elements of each spatial axis from `starts` on, with zeros past its end."""
    amounts = [(-start, size + start - own) for start, size, own in zip(starts, sizes, x.shape[2:], strict=True)]
    return aten.constant_pad_nd(x, [amount for pair in reversed(amounts) for amount in pair])


def _weight_gradient(
    fine: Tensor, coarse: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    """A convolution of its two sides, in which the batch plays the part of the channels."""
    batch, channels, *area = fine.shape
    grouped = fine.reshape(batch, groups, channels // groups, math.prod(area)).transpose(0, 2)
    images = grouped.reshape(channels // groups, groups * batch, *area)
    zeros = [0] * len(area)
    result = aten.convolution(images, coarse.transpose(0, 1), None, dilation, padding, stride, False, zeros, groups)
    return _window(result.transpose(0, 1), zeros, kernel)


def convolution(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axes = x.dim() - 2
    stride, padding, dilation = (per_axis(values, axes) for values in (stride, padding, dilation))
    zeros = [0] * axes
    of_input = of_weight = of_bias = None
    if output_mask[0]:
        inner, outer = (padding, zeros) if transposed else (zeros, padding)
        full = aten.convolution(gradient, weight, None, stride, inner, dilation, not transposed, zeros, groups)
        of_input = _window(full, outer, x.shape[2:])
    if output_mask[1]:
        sides = (gradient, x) if transposed else (x, gradient)
        of_weight = _weight_gradient(*sides, weight.shape[2:], stride, padding, dilation, groups)
    if output_mask[2]:
        of_bias = gradient.sum([0, *range(2, x.dim())])
    return of_input, of_weight, of_bias
