"""GPTQ: rounds a matrix column by column, and adjusts the remaining columns to cancel the error so far.

This form of the method (Frantar et al., 2022) needs one Cholesky factor and no inverse. With the inputs' second moment
`H = L Lᵀ`, an error `E` costs `|E L|²`. Column j of `E L` involves only columns j and later of `E`. So, going from the
last column to the first, each column's target can be chosen to make its own term zero. Where the gradients show that
rows can make up for each other too, as within a head's queries or keys, the same is done for them (Tseng et al., 2025).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from convert_cli.compress import products
from convert_cli.compress.usage import Usage

# A few thousand tokens show correlations that other text lacks. To weaken those, the second moment's diagonal is raised
# by a share of itself and by a share of its mean. The first share grows with the columns for each token.
_SHRINKAGE, _DAMPING = 0.25, 0.15
# Those are shares of what is left without this many of the largest directions. A text's first token alone can make up
# nearly all of a second moment.
_LARGEST_DIRECTIONS = 8
# Columns are processed in blocks within blocks. Only the outer blocks use oneDNN, because it keeps a megabyte for each
# shape of product.
_OUTER_COLUMNS, _BLOCK_COLUMNS, _INNER_COLUMNS = 512, 32, 16
# Each row block is rounded in this many steps, if that leaves at most this share of the loss.
_ROW_STEPS, _MOST_LEFT = 8, 0.85


@dataclass(frozen=True)
class ColumnBlock:
    """Some columns that are to be rounded together. Each tensor has a row for each of them."""

    numbers: Tensor
    # The weights, adjusted for the errors before this block.
    targets: Tensor
    # Column j should be rounded from `aims[j] - shares[j, j + 1 :] @ values[j + 1 :]`, and a miss costs `costs[j]`.
    aims: Tensor
    shares: Tensor
    costs: Tensor

    def round_columns(self, aims: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
        """The rounded values. `aims` is left holding what each was rounded from."""
        values = torch.empty_like(aims)
        for inner in _backwards(range(len(aims)), _INNER_COLUMNS):
            aims[inner].addmm_(self.shares[inner, inner.stop :], values[inner.stop :], alpha=-1)
            shares, known = self.shares[inner, inner], values[inner].T
            for at in reversed(range(len(shares))):
                target = aims[inner.start + at].addmv_(known[:, at + 1 :], shares[at, at + 1 :], alpha=-1)
                values[inner.start + at] = rounded(target)
        return values


# Given the numbers of some rows, it returns what rounds a block of their columns.
Rounder = Callable[[Tensor], Callable[[ColumnBlock], Tensor]]


class GPTQ:
    def __init__(self, usage: Usage, block: int = 1) -> None:
        """Each `block` neighbouring columns are rounded together."""
        self._sets = [_Columns(moment, usage.tokens, block) for moment in usage.moments]
        # What an error in each column costs once the others have made up for it.
        self.costs = torch.cat([columns.costs[columns.order.argsort()] for columns in self._sets])
        row_blocks = None if usage.row_blocks is None else _RowBlocks(usage.row_blocks)
        self._row_blocks = row_blocks if row_blocks and row_blocks.left <= _MOST_LEFT else None
        self.costs *= self._row_blocks.left if self._row_blocks else 1

    @property
    def height(self) -> int:
        """`round` takes a multiple of this many rows."""
        return self._row_blocks.order.shape[1] if self._row_blocks else 1

    def round(self, rows: Tensor, first: int, rounder: Rounder) -> Tensor:
        """The rounded values of the matrix's rows from number `first` on."""
        if not self._row_blocks:
            return self._round(rows, rounder(torch.arange(len(rows))))
        own = slice(first // self.height, (first + len(rows)) // self.height)
        factors, order = self._row_blocks.factors[own], self._row_blocks.order[own]
        order = order + torch.arange(0, len(rows), self.height)[:, None]
        values, errors = torch.empty_like(rows), rows[order]
        for step in _backwards(range(self.height), self.height // _ROW_STEPS):
            index, done = order[:, step].flatten(), slice(step.stop, None)
            carried = factors[:, done, step].mT @ errors[:, done]
            targets = errors[:, step] + torch.linalg.solve_triangular(factors[:, step, step].mT, carried, upper=True)
            values[index] = self._round(targets.flatten(0, 1), rounder(index))
            errors[:, step] -= values[index].view_as(targets)
        return values

    def _round(self, rows: Tensor, rounded: Callable[[ColumnBlock], Tensor]) -> Tensor:
        values, first = rows.new_empty(rows.T.shape), 0
        for columns in self._sets:
            values.index_copy_(0, first + columns.order, columns.round(rows, first, rounded))
            first += len(columns.order)
        return values.T.contiguous()


class _Columns:
    """Columns that make up for each other's errors."""

    def __init__(self, moment: Tensor, tokens: int, block: int) -> None:
        unit = moment.diagonal().max().clamp(min=1e-30)
        sizes, rest = moment.diagonal() / unit, _without_largest(moment) / unit
        # The last two terms outweigh the moment's own rounding errors.
        raised = _SHRINKAGE * len(rest) / tokens * rest + _DAMPING * rest.mean() + 3e-4 * sizes + 1e-9
        # The columns that matter most are rounded first, while most others can still make up for them.
        blocks = sizes.view(-1, block)
        order = blocks.argsort(stable=True) + torch.arange(0, len(sizes), block)[:, None]
        self.order = order[blocks.mean(1).argsort(stable=True)].flatten()
        self._block = block if block > 1 else _BLOCK_COLUMNS
        # The transpose is the same matrix in LAPACK's layout, which spares a copy.
        factor = moment[self.order[:, None], self.order].div_(unit).T
        factor.diagonal().add_(raised[self.order])
        torch.linalg.cholesky(factor, out=factor)
        pivots = factor.diagonal().clone()
        self.costs = pivots.square() * unit
        # Row j holds how much of each later column's error is added to column j.
        self._shares = factor.div_(pivots).T

    def round(self, rows: Tensor, first: int, rounded: Callable[[ColumnBlock], Tensor]) -> Tensor:
        """The rounded values, with one row for each of these columns."""
        numbers, shares, costs = first + self.order, self._shares, self.costs / self.costs.max()
        errors = rows.T[numbers].contiguous()
        values = torch.empty_like(errors)
        for outer in _backwards(range(len(numbers)), max(1, _OUTER_COLUMNS // self._block) * self._block):
            with products.relaxed():
                values[outer] = shares[outer, outer.stop :] @ errors[outer.stop :]
            for own in _backwards(range(outer.start, outer.stop), self._block):
                done = slice(own.stop, outer.stop)
                carried, within = values[own].addmm_(shares[own, done], errors[done]), shares[own, own].contiguous()
                aims = torch.addmm(carried, within, errors[own])
                values[own] = rounded(ColumnBlock(numbers[own], carried + errors[own], aims, within, costs[own]))
                errors[own] -= values[own]
        return values


class _RowBlocks:
    """Rows that make up for each other's errors."""

    def __init__(self, moments: Tensor) -> None:
        moments = moments / moments.max().clamp(min=1e-30)
        sizes = moments.diagonal(0, 1, 2)
        self.order = sizes.argsort(stable=True)
        sizes += 0.3 * sizes + 0.1 * sizes.mean(1, keepdim=True) + 1e-9
        row_blocks = torch.arange(len(moments))[:, None, None]
        self.factors = torch.linalg.cholesky(moments[row_blocks, self.order[..., None], self.order[:, None]])
        steps = _backwards(range(sizes.shape[1]), sizes.shape[1] // _ROW_STEPS)
        # The share of the loss that remains.
        self.left = float(sum(self.factors[:, step, step].square().sum() for step in steps) / sizes.sum())


def _without_largest(moment: Tensor) -> Tensor:
    """The diagonal that remains after a few steps of a pivoted Cholesky factorisation."""
    rest, found = moment.diagonal().clone(), moment.new_zeros(_LARGEST_DIRECTIONS, len(moment))
    for direction in found:
        if rest[at := rest.argmax()] > 1e-4 * moment[at, at]:
            direction.copy_((moment[at] - found[:, at] @ found) / rest[at].sqrt())
            rest.sub_(direction.square()).clamp_(min=0)
    return rest


def _backwards(columns: range, size: int) -> list[slice]:
    return [slice(start, min(start + size, columns.stop)) for start in reversed(columns[::size])]
