"""Distances between rows, and spread about a mean."""

import math

import torch
from torch import Tensor


def _norm(differences: Tensor, p: float) -> Tensor:
    sizes = differences.abs()
    if p == 0:
        return (sizes != 0).sum(-1).to(sizes.dtype)
    if p == math.inf:
        return sizes.amax(-1)
    return sizes.sum(-1) if p == 1 else sizes.pow(p).sum(-1).pow(1 / p)


def cdist(first: Tensor, second: Tensor, p: float, compute_mode: int | None) -> Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    first, second = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (first, second))
    return _norm(first[:, :, None] - second[:, None], p).view(*batch, first.shape[1], second.shape[1])


def pdist(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    rows, pairs = torch.arange(count), torch.arange(count * (count - 1) // 2)
    pairs_before = rows * (2 * count - 1 - rows) // 2
    first = (pairs[:, None] >= pairs_before).sum(1) - 1
    return _norm(x[first] - x[pairs - pairs_before[first] + first + 1], p)


def var_mean(
    x: Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.var.correction(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)
