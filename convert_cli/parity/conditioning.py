"""Measures how far fp32's own rounding moves the reference's logits.

On some inputs a model amplifies it ten thousand times: GPT-2 does with left padding. No other order of summation can
then meet a fixed limit on the difference, not even PyTorch's own eager attention against its SDPA.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convert_cli.parity.reference import Reference

# About what one order of summation differs from another, over the few hundred terms of a product.
_ROUNDING = 2.0**-21
_DRAWS, _PIECE = 3, 32


class _Rounding(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in ("addmm", "linear") and type(result) is torch.Tensor:
            return result + result * _ROUNDING * torch.randn(result.shape, generator=self._random)
        return result


def own_error(reference: Reference) -> torch.Tensor:
    """For each row, the most that any logit moved. It is zero for saved results, which cannot be run again."""
    rows = sum(len(probe.positions) for probe in reference.probes)
    moved = torch.zeros(rows)
    for seed in range(_DRAWS if reference.rerun else 0):
        assert reference.rerun
        other = reference.rerun(lambda *_, seed=seed: _Rounding(seed))
        for start in range(0, rows, _PIECE):
            ours, theirs = (one.expected(start, start + _PIECE).logits for one in (reference, other))
            moved[start : start + _PIECE].clamp_(min=(ours - theirs).abs().amax(-1))
    return moved
