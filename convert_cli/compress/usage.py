"""Calibration's statistics for one matrix: the moments of its inputs, and how much each of its outputs matters."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from convert_cli.compress import products
from convert_cli.source.bases import Basis

# A wider matrix has a second moment for each of several sets of columns.
WIDEST_MOMENT = 8192
_MOMENT_COLUMNS, _MOMENT_TOKENS = 256, 1024
# Rows are related to each other within row blocks of one of these heights, which is about a head of attention.
_ROW_BLOCK_HEIGHTS = (128, 64)


@dataclass(frozen=True)
class Usage:
    """An error `E` adds about `sum(row_shares[i] * E[i] @ H @ E[i])` to the mean KL."""

    # The blocks on the diagonal of `H`: the second moment of the inputs, each token weighted by how much it matters.
    moments: list[Tensor]
    row_shares: Tensor
    tokens: int
    # `[row blocks, height, height]`: the blocks on the diagonal of the gradients' second moment.
    row_blocks: Tensor | None = None

    def changed(self, basis: Basis | None, scale: float, rows: slice) -> "Usage":
        """The usage of some rows of the matrix, once it has been scaled and put into another basis."""
        moments, shares, row_blocks = self.moments, self.row_shares / scale**2, self.row_blocks
        if basis:
            moments = [basis.inputs(basis.inputs(moment).T) for moment in moments]
        if basis and basis.rotated_rows:
            shares, row_blocks = shares.mean().expand_as(shares), None
        return Usage(moments, shares[rows], self.tokens, row_blocks if len(shares[rows]) == len(shares) else None)

    @staticmethod
    def read(stored: dict[str, Any]) -> "Usage":
        """From the result of `Tally.stored`."""
        moments = [_mirrored(_upper_moment(part) if torch.is_tensor(part) else part) for part in stored["moments"]]
        return Usage(moments, stored["row_shares"], stored["tokens"], stored["row_blocks"])


@dataclass
class Tally:
    """Gathers a matrix's `Usage` from its uses."""

    rows: Tensor
    # The samples are the largest thing that calibration holds, so they are kept in bf16.
    samples: list[Tensor] = field(default_factory=list)
    row_blocks: Tensor | None = None

    def add_product(self, inputs: Tensor, gradient: Tensor) -> None:
        """Each token is weighted by how much the predictions depend on the product's result for it."""
        squares, sizes = gradient.square(), inputs.square().sum(1)
        self.rows += sizes @ squares
        self.samples.append((inputs * squares.sum(1, keepdim=True).sqrt_()).bfloat16())
        # The rows of a tall matrix are an MLP's neurons or a head's tokens, which cannot stand in for each other.
        height = next((height for height in _ROW_BLOCK_HEIGHTS if len(self.rows) % height == 0), None)
        if height and len(self.rows) <= 2 * inputs.shape[1]:
            parts = (gradient * sizes.sqrt_()[:, None]).view(len(gradient), -1, height).transpose(0, 1)
            self.row_blocks = parts.mT @ parts + (0 if self.row_blocks is None else self.row_blocks)

    def add_lookup(self, ids: Tensor, gradient: Tensor) -> None:
        """An error in a table's row is multiplied by the gradient, so the gradient takes the place of the input."""
        self.rows.index_add_(0, ids, gradient.square().sum(1))
        self.samples.append(gradient.bfloat16())

    def stored(self, all_tokens: int) -> dict[str, Any] | None:
        """The usage in its smallest form. None if the matrix had no effect on the text, or no finite one."""
        if not 0 < (total := self.rows.sum()) < torch.inf:
            return None
        samples = torch.cat(self.samples)
        tokens, width = samples.shape
        sets = samples.split(math.ceil(width / math.ceil(width / WIDEST_MOMENT) / 128) * 128, 1)
        # An expert sees so few tokens that they take less room than their second moment.
        moments = [part.clone() if 4 * tokens <= part.shape[1] else _upper_moment(part) for part in sets]
        shares = self.rows / total / (2 * all_tokens)
        return {"moments": moments, "row_shares": shares, "tokens": tokens, "row_blocks": self.row_blocks}


def stored_bytes(shape: torch.Size, tokens: int) -> int:
    """At most how much `Tally.stored` gives for a matrix, or for a stack of experts that share the tokens."""
    width = shape[-1]
    whole = math.prod(shape[:-2]) * 2 * width * (min(width, WIDEST_MOMENT) + _MOMENT_COLUMNS)
    return whole if len(shape) == 2 else min(whole, 64 * tokens * width)


@products.relaxed()
def _upper_moment(samples: Tensor) -> list[Tensor]:
    """The second moment's rows from its diagonal on, in strips."""
    width = samples.shape[1]
    starts = range(0, width, _MOMENT_COLUMNS)
    strips = [torch.zeros(min(_MOMENT_COLUMNS, width - start), width - start) for start in starts]
    for part in samples.split(_MOMENT_TOKENS):
        columns = part.T.float().contiguous()
        for start, strip in zip(starts, strips, strict=True):
            strip += columns[start : start + len(strip)] @ columns[start:].T
    return strips


def _mirrored(strips: list[Tensor]) -> Tensor:
    width = strips[0].shape[1]
    moment = torch.empty(width, width)
    for strip in strips:
        start = width - strip.shape[1]
        moment[start : start + len(strip), start:], moment[start:, start : start + len(strip)] = strip, strip.T
    return moment
