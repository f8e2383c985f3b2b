"""Linear quantisation: a scale for each row in int8, and a scale and an offset for each block in int4."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from convert_cli.compress.gptq import ColumnBlock, Rounder

# How much of a block's range its grid may span. Clipping an extreme weight gives the others finer steps.
_SPANS = (1.06, 1.02, 0.98, 0.94, 0.9, 0.85, 0.78)
# The same, under GPTQ and for a block of 32. A longer block has rarer extremes, so each doubling takes off a little.
_GPTQ_SPANS, _LESS_PER_DOUBLING = torch.linspace(0.83, 1.03, 5)[:, None], 0.05
# A checkpoint in bf16 stores a grid's values with up to this relative error.
_STORAGE_ERROR = 2.0**-7
# This many blocks are searched at once, which keeps the search in the processor's cache.
_BLOCKS_AT_ONCE = 4096


@dataclass(frozen=True)
class Grid:
    """A weight is `scale * step`, for a whole step from `lowest` to `lowest + 2**bits - 1`."""

    bits: int
    # Both are `[rows, blocks]`. Scales are positive, like those that coremltools writes.
    scales: Tensor
    lowest: Tensor
    is_exact: bool = False

    def nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and the values that they stand for."""
        scales, lowest = self.scales[..., None], self.lowest[..., None]
        steps = (rows.reshape(*self.scales.shape, -1) / scales).round_().clamp_(lowest, lowest + 2**self.bits - 1)
        codes = (steps - (lowest + 2 ** (self.bits - 1))).to(torch.int8)
        return codes.view(rows.shape), steps.mul_(scales).view(rows.shape)

    def rounder(self, count: int) -> Rounder:
        return lambda rows: partial(self._round, rows)

    def for_rows(self, first: int, count: int, height: int) -> "Grid":
        """The matrices of a stack, which are each `height` rows, share a grid before iOS 18."""
        places = torch.arange(first, first + count) % height
        return Grid(self.bits, self.scales[places], self.lowest[places])

    def _round(self, rows: Tensor, block: ColumnBlock) -> Tensor:
        """This grid has one scale for each row."""
        scales, lowest = self.scales[rows, 0], self.lowest[rows, 0]
        highest = lowest + 2**self.bits - 1
        return block.round_columns(block.aims / scales, lambda x: x.round().clamp_(lowest, highest)).mul_(scales)

    @property
    def operands(self) -> dict[str, Tensor]:
        return {"scales": self.scales, "offsets": (-(2 ** (self.bits - 1)) - self.lowest).to(torch.int8)}


@dataclass(frozen=True)
class _Unchosen(Grid):
    """An int4 grid that is filled in as GPTQ reaches each block."""

    dtype: torch.dtype = torch.float16

    def _round(self, rows: Tensor, block: ColumnBlock) -> Tensor:
        """Rounds the block with several scales side by side, and keeps the one that loses least in each row."""
        size, count = block.aims.shape
        low, span = _range(block.targets)
        scales = span / 15 * (_GPTQ_SPANS - _LESS_PER_DOUBLING * min(2, math.log2(size / 32)))
        lowest = ((low + span / 2) / scales - 7.5).round_().clamp_(-15, 0).flatten()
        aims, highest, scales = (block.aims[:, None] / scales).view(size, -1), lowest + 15, scales.flatten()
        steps = block.round_columns(aims, lambda x: x.round().clamp_(lowest, highest))
        misses = aims.sub_(steps)
        losses = (block.costs @ misses.square()) * scales.square()
        best = losses.view(-1, count).T.contiguous().argmin(1) * count + torch.arange(count)
        steps, misses = steps.index_select(1, best), misses.index_select(1, best)
        # For given steps, least squares yields the best scale.
        effects = block.shares @ steps
        change = (block.costs @ (effects * misses)) / (block.costs @ effects.square()).clamp_(min=1e-30)
        scales = _storable(scales[best] * (1 + change.clamp_(-0.5, 0.5)), self.dtype)
        number = int(block.numbers[0]) // size
        self.scales[rows, number], self.lowest[rows, number] = scales, lowest[best]
        return steps.mul_(scales)


def unchosen(rows: Tensor, block: int, dtype: torch.dtype) -> Grid:
    scales, lowest = torch.empty(2, len(rows), rows.shape[1] // block)
    return _Unchosen(4, scales, lowest, dtype=dtype)


def symmetric(peaks: Tensor, dtype: torch.dtype) -> Grid:
    """The int8 grid for rows with these largest magnitudes."""
    scales = _storable(peaks[:, None] / 127, dtype)
    # Among subnormal numbers the nearest scale can be far too small.
    scales = torch.where(scales * 127.5 < peaks[:, None], _storable(scales + _smallest(dtype), dtype), scales)
    return Grid(8, scales, torch.full_like(scales, -128))


def search(rows: Tensor, block: int, dtype: torch.dtype) -> Grid:
    """The int4 grid with the least squared error."""
    if found := recovered(rows, block, dtype):
        return found
    parts = [_search(_by_block(part, block)) for part in rows.split(max(1, _BLOCKS_AT_ONCE * block // rows.shape[1]))]
    scales, lowest = (torch.cat(column).view(len(rows), -1) for column in zip(*parts, strict=True))
    return Grid(4, _storable(scales, dtype), lowest)


def recovered(rows: Tensor, block: int, dtype: torch.dtype) -> Grid | None:
    """The grid that the rows already lie on, if there is one."""
    return _recover(rows, block, dtype) if lies_on_grid(rows, block) else None


def lies_on_grid(rows: Tensor, block: int) -> bool:
    """Whether a few of the rows, not all zero, look as quantisation-aware training leaves them."""
    sample = rows[:: max(1, len(rows) // 4)]
    # Nearly all matrices have more than 16 values in their first block, which is far quicker to see.
    is_possible = bool(sample.any()) and len(sample[0, :block].unique()) <= 16
    return is_possible and _recover(sample, block, torch.float32) is not None


def _by_block(rows: Tensor, block: int) -> Tensor:
    """`[block, blocks]`, since sums across rows are quicker than sums along short ones."""
    return rows.reshape(-1, block).T.contiguous()


def _smallest(dtype: torch.dtype) -> float:
    return 2.0**-24 if dtype == torch.float16 else torch.finfo(dtype).tiny


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.clamp(min=_smallest(dtype)).to(dtype).float()


def _range(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's least value and range. The range includes zero, because an offset is itself an int4."""
    low = blocks.amin(0).clamp_(max=0)
    return low, (blocks.amax(0).clamp_(min=0) - low).clamp_(min=1e-20)


def _search(blocks: Tensor) -> tuple[Tensor, Tensor]:
    low, span = _range(blocks)
    middle = low + span / 2
    best_gain, best_scale, best_lowest = torch.zeros_like(low), span / 15, torch.full_like(low, -8)
    for share in _SPANS:
        step = span * (share / 15)
        unbounded, below = (blocks / step).round_(), (middle / step - 7.5).floor_()
        for lowest in (below.clamp(-15, 0), (below + 1).clamp_(-15, 0)):
            steps = unbounded.clamp(lowest, lowest + 15)
            # For given steps, least squares yields the best scale and how much of the error it removes.
            overlap = (blocks * steps).sum(0)
            scale = overlap / steps.square_().sum(0).clamp_(min=1e-30)
            is_better = (gain := overlap * scale) > best_gain
            best_gain = torch.maximum(gain, best_gain)
            best_scale, best_lowest = scale.where(is_better, best_scale), lowest.where(is_better, best_lowest)
    return best_scale, best_lowest


def _recover(rows: Tensor, block: int, dtype: torch.dtype) -> Grid | None:
    """The grid that every block already lies on, if there is one. A block need not reach the ends of its grid."""
    blocks = _by_block(rows, block)
    low, span = _range(blocks)
    least, best_scale = torch.full_like(low, torch.inf), span
    for count in range(1, 16):
        steps = (blocks * (count / span)).round_()
        scale = _storable((blocks * steps).sum(0) / steps.square().sum(0).clamp_(min=1), dtype)
        error = steps.mul_(scale).sub_(blocks).abs_().amax(0)
        best_scale, least = scale.where(error < least, best_scale), torch.minimum(error, least)
    if (least > _STORAGE_ERROR * blocks.abs().amax(0)).any():
        return None
    lowest = (low / best_scale).round_().clamp_(-15, 0)
    return Grid(4, best_scale.view(len(rows), -1), lowest.view(len(rows), -1), is_exact=True)
