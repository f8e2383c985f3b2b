"""Estimates how large a recurrent state grows if one token repeats for the whole context.

A state that decays slowly grows for as long as its input repeats, far past any headroom. What it would reach is a
geometric series, so a few measured tokens tell it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# After this many equal tokens, the convolution before a scan gives a steady result.
_SETTLED = 5


def run_ends(ids: Sequence[int]) -> list[int]:
    return [at for at in range(_SETTLED - 1, len(ids)) if len(set(ids[at + 1 - _SETTLED : at + 1])) == 1]


def extended(operands: Sequence[Tensor], scanned: Sequence[Tensor], ends: list[int], context: int) -> Sequence[Tensor]:
    """A scan's results and state, as if each token at `ends` had come `context` times. `export/scans.py` has the op."""
    (q, k, v, decay, rate, _), (results, state) = operands, scanned
    # The delta rule takes back what a key has already written, so its state does not grow.
    if rate is not None or not ends:
        return scanned
    q, k = (x[ends].repeat_interleave(len(state) // x.shape[1], 1) for x in (q, k))
    steps = decay[ends].clamp(max=-1e-12)
    grown = (k * torch.expm1(context * steps) / torch.expm1(steps))[..., None] * v[ends][:, :, None]
    results = results.index_copy(0, torch.tensor(ends), (q[:, :, None] @ grown).squeeze(2))
    return results, torch.maximum(state.abs(), grown.abs().amax(0))
