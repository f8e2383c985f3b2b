"""A layer's output, reduced to a few random projections per position. They keep distances, and take little room."""

import functools

import numpy as np
import torch

WIDTH = 16


@functools.cache
def _projection(channels: int) -> torch.Tensor:
    # Saved references depend on these numbers, and numpy keeps this generator's stream fixed for good.
    return torch.from_numpy(np.random.RandomState(0).standard_normal((channels, WIDTH))).float()


def sketch(hidden: torch.Tensor, member: int, positions: list[int]) -> torch.Tensor:
    """`hidden` is `[..., batch, tokens, channels]`. Any leading axes count as more channels."""
    rows = hidden[..., member, positions, :].movedim(-2, 0).flatten(1).float()
    return rows @ _projection(rows.shape[1])


def peak(hidden: torch.Tensor) -> float:
    return float(torch.stack(hidden.aminmax()).abs().max())
