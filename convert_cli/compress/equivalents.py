"""The plan's own ops in plain torch, which can run them and find their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convert_cli.export.scans import SCAN
from coreml_patches.half.norms import MAGNITUDE, NORMALIZE


def _magnitude(x: Tensor, dims: list[int], eps: float) -> Tensor:
    return (x.square().mean(dims, keepdim=True) + eps).sqrt()


def _normalize(x: Tensor, dims: list[int], eps: float) -> Tensor:
    return x / _magnitude(x, dims, eps)


def _scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
    q, k = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (q, k))
    results = []
    for token, (query, key, value, kept) in enumerate(zip(q, k, v[:, :, None], decay.exp()[..., None], strict=True)):
        state = state * kept
        if rate is not None:
            value = rate[token, :, None] * (value - key @ state)
        state = state + key.mT * value
        results.append(query @ state)
    return torch.stack(results).squeeze(2), state


_EQUIVALENTS: dict[Any, Callable[..., Any]] = {MAGNITUDE: _magnitude, NORMALIZE: _normalize, SCAN: _scan}


def function_of(node: Node) -> Any:
    return _EQUIVALENTS.get(node.target, node.target)


def elements_kept(node: Node) -> int:
    """About how much of this op's work autograd holds on to."""
    value = node.meta.get("val")
    if node.target is SCAN and value:
        return 2 * len(value[0]) * value[1].numel()
    return value.numel() if isinstance(value, Tensor) else 0
