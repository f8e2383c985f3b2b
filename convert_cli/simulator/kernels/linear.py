"""Matrix products. All accumulate in fp32."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from convert_cli.matmul import streamed
from convert_cli.simulator.kernels.registry import Tensors, kernel, widened
from convert_cli.simulator.weights import Weight

# How many of a weight's elements are read at once.
_READ_ELEMENTS = 1 << 23
# Attention runs on chunks of queries, whose scores are few enough to stay in the processor's cache.
_SCORE_ELEMENTS = 1 << 19
# Up to this many rows, torch's own fp16 product beats widening the weight. It too accumulates in fp32.
_DIRECT_ROWS = 2


@kernel
def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """The weight may be the kernel of a 1x1 convolution, which has further axes of size 1."""
    outputs, width = weight.shape[:2]
    if x.shape[-1] != width:
        raise ValueError(f"rows of {x.shape[-1]} do not fit a weight of shape {list(weight.shape)}")
    if x.is_meta or not x.is_floating_point():
        return functional.linear(
            x.double(), weight.whole().flatten(1).double(), None if bias is None else bias.double()
        )
    rows = x.numel() // width
    pieces = ((start, piece.flatten(1)) for start, piece in weight.pieces(_READ_ELEMENTS))
    if rows > _DIRECT_ROWS:
        return streamed(x, (piece for _, piece in pieces), outputs, bias)
    # A bias is added before the rounding only when the input is a matrix.
    operand = x if bias is None else x.reshape(rows, width)
    parts = [_direct_linear(operand, piece, bias, start) for start, piece in pieces]
    result = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return result if bias is None else result.view(*x.shape[:-1], outputs)


def _direct_linear(x: Tensor, piece: Tensor, bias: Tensor | None, start: int) -> Tensor:
    offset = None if bias is None else bias[start : start + len(piece)]
    if piece.dtype is x.dtype and (offset is None or offset.dtype is x.dtype):
        return functional.linear(x, piece, offset)
    return functional.linear(x.float(), piece.float(), None if offset is None else offset.float())


@kernel
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    if x.is_floating_point() or y.is_floating_point():
        x, y = x.float(), y.float()
    return torch.matmul(x.mT if transpose_x and x.dim() > 1 else x, y.mT if transpose_y and y.dim() > 1 else y)


@kernel
def einsum(values: Tensors, equation: str) -> Tensor:
    return torch.einsum(equation, *map(widened, values))


@kernel
def scaled_dot_product_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """The products of queries and keys are rounded to the operands' dtype, as they may be on a device."""
    keys, values, scale = key.float().mT, value.float(), query.shape[-1] ** -0.5
    mask = torch.zeros(()) if attn_mask is None else attn_mask
    mask = torch.atleast_2d(torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask)
    count = query.shape[-2]
    step = count if query.is_meta else max(16, _SCORE_ELEMENTS // (query.shape[:-2].numel() * key.shape[-2]))
    masks = mask.expand(*mask.shape[:-2], count, -1).split(step, -2)
    chunks = []
    for rows, hidden in zip(query.float().split(step, -2), masks, strict=True):
        scores = (rows @ keys).to(query.dtype).float()
        chunks.append(torch.add(hidden.float(), scores, alpha=scale).softmax(-1) @ values)
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, -2)
