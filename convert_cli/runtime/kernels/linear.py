"""Matrix products. All accumulate in fp32."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from convert_cli.runtime.kernels.registry import Tensors, kernel, widened
from convert_cli.runtime.weights import Weight

# How many of a weight's elements are read at once, and how many of those are widened to fp32 at once.
_READ_ELEMENTS = 1 << 24
_WIDENED_ELEMENTS = 1 << 20


@kernel
def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    outputs, width = weight.shape
    rows = x.reshape(-1, x.shape[-1])
    result = rows.new_empty(len(rows), outputs)
    operand = widened(rows)
    start = 0
    for piece in weight.pieces(_READ_ELEMENTS):
        for part in piece.split(max(1, _WIDENED_ELEMENTS // width)):
            stop = start + len(part)
            offset = None if bias is None else widened(bias[start:stop])
            result[:, start:stop] = functional.linear(operand, widened(part), offset)
            start = stop
    return result.view(*x.shape[:-1], outputs)


@kernel
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x, y = widened(x), widened(y)
    return torch.matmul(x.mT if transpose_x and x.dim() > 1 else x, y.mT if transpose_y and y.dim() > 1 else y)


@kernel
def einsum(values: Tensors, equation: str) -> Tensor:
    return torch.einsum(equation, *map(widened, values))


@kernel
def scaled_dot_product_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """Written out, because torch's own gives zeros for a fully masked row and MIL's definition gives NaN."""
    scores = (query.float() / math.sqrt(query.shape[-1])) @ key.float().mT
    if attn_mask is not None:
        scores += torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype is torch.bool else attn_mask
    return scores.softmax(-1) @ value.float()
