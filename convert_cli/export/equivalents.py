"""Plain torch versions of our custom ops, so that an exported graph can be run and differentiated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from convert_cli.export.cache import CORNER, EXTEND, TEXT_START
from convert_cli.export.recurrent import RECALL, STORE
from convert_cli.export.scans import SCAN
from convert_cli.export.tracing import LAYER_OUTPUT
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


def _extend(state: Tensor, new: Tensor, begin: Tensor, end: Tensor, oldest: Tensor, span: int) -> Tensor:
    earlier = int(begin[2] - oldest[2])
    return functional.pad(new, (0, 0, earlier, span - earlier - new.shape[2]))


_EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    MAGNITUDE: _magnitude,
    NORMALIZE: _normalize,
    SCAN: _scan,
    LAYER_OUTPUT: lambda x, path: x,
    # The ops on states act as they do in a first call, when every state holds zeros.
    EXTEND: _extend,
    CORNER: lambda position: torch.tensor([0, 0, position, 0]),
    TEXT_START: lambda *_: torch.zeros(1, dtype=torch.int64),
    RECALL: lambda state, continues, shape: torch.zeros(shape),
    STORE: lambda state, value: value,
}


def function_of(node: Node) -> Any:
    return _EQUIVALENTS.get(node.target, node.target)
