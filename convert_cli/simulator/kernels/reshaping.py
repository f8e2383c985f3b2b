"""Ops that rearrange elements without changing them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from convert_cli.simulator.kernels.registry import Ints, Tensors, kernel


@kernel
def identity(x: Tensor) -> Tensor:
    return x


@kernel
def reshape(x: Tensor, shape: Ints) -> Tensor:
    """A 0 copies the size of the matching dimension, counted from the right, or is 1 where there is none."""
    if 0 in shape:
        sizes = [*[1] * len(shape), *x.shape][-len(shape) :]
        shape = [wanted or size for wanted, size in zip(shape, sizes, strict=True)]
    return x.reshape(shape)


@kernel
def reshape_like(x: Tensor, ref_tensors: Tensors, begins: Tensors, ends: Tensors, end_masks: Tensors) -> Tensor:
    spans = zip(ref_tensors, begins, ends, end_masks, strict=True)
    return x.reshape([size for ref, begin, end, rest in spans for size in ref.shape[begin : None if rest else end]])


@kernel
def expand_dims(x: Tensor, axes: Ints) -> Tensor:
    rank = x.dim() + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


@kernel
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(tuple(axes))


@kernel
def flatten2d(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel
def transpose(x: Tensor, perm: Ints) -> Tensor:
    return x.permute(*perm)


@kernel
def reverse(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.flip(list(range(x.dim()) if axes is None else axes))


@kernel
def reverse_sequence(x: Tensor, lengths: Ints, seq_axis: int = 0, batch_axis: int = 0) -> Tensor:
    result = x.clone()
    for index, length in enumerate(lengths):
        part = result.narrow(batch_axis, index, 1).narrow(seq_axis, 0, length)
        part.copy_(part.flip(seq_axis))
    return result


@kernel
def concat(values: Tensors, axis: int, interleave: bool = False) -> Tensor:
    if values[0].dim() == 0:
        return torch.stack(list(values))
    if interleave:
        axis %= values[0].dim()
        return torch.stack(list(values), axis + 1).flatten(axis, axis + 1)
    return torch.cat(list(values), axis)


@kernel
def stack(values: Tensors, axis: int) -> Tensor:
    return torch.stack(list(values), axis)


@kernel
def split(x: Tensor, axis: int, num_splits: int | None = None, split_sizes: Ints | None = None) -> Tensors:
    if split_sizes is None:
        assert num_splits, "coremltools' definition requires one of the two"
        split_sizes = [x.shape[axis] // num_splits] * num_splits
    return x.split_with_sizes(split_sizes, axis)


@kernel
def tile(x: Tensor, reps: Ints) -> Tensor:
    if len(reps) != x.dim() or min(reps) < 1:
        raise ValueError(f"{list(reps)} are not positive repetitions of each of {x.dim()} dimensions")
    return x.repeat(*reps)


@kernel
def pad(x: Tensor, pad: Ints, mode: str = "constant", constant_val: float = 0) -> Tensor:
    """`pad` has the amounts before and after each of the last dimensions, in order."""
    if min(pad, default=0) < 0:
        raise ValueError(f"the padding {list(pad)} is negative")
    for axis, before, after in zip(range(-len(pad) // 2, 0), pad[::2], pad[1::2], strict=True):
        if before or after:
            x = _padded_last(x.movedim(axis, -1), before, after, mode, constant_val).movedim(-1, axis)
    return x


def _padded_last(x: Tensor, before: int, after: int, mode: str, value: float) -> Tensor:
    if mode == "constant":
        return functional.pad(x, (before, after), value=value)
    return functional.pad(x.reshape(1, -1, x.shape[-1]), (before, after), mode).reshape(*x.shape[:-1], -1)


@kernel
def sliding_windows(x: Tensor, axis: int, size: int, stride: int = 1) -> Tensor:
    axis %= x.dim()
    return x.unfold(axis, size, stride).movedim(-1, axis + 1)
