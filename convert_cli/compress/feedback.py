"""Rounds a matrix column by column, moving the columns still to come so that they cancel the error so far.

This is GPTQ (Frantar et al., 2022) in the form that needs one Cholesky factor and no inverse. With the inputs' second
moment `H = L Lᵀ`, an error `E` costs `|E L|²`. Column j of `E L` involves only columns j and later of `E`, so going
from the last column to the first, each can be aimed at making its own term zero.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# A few thousand tokens show correlations that other text lacks. These raise the diagonal by a share of itself, and by
# a share of its mean.
_SHRINKAGE, _DAMPING = 0.1, 0.01
_COLUMNS_AT_ONCE = 64


class Feedback:
    def __init__(self, samples: Tensor) -> None:
        """`samples` is `[tokens, columns]`, and not all zero."""
        samples = samples / samples.abs().max()
        # The columns that matter most are rounded first, while most others can still make up for them.
        self._order = samples.square().sum(0).argsort(stable=True)
        samples = samples[:, self._order]
        moment = samples.T @ samples
        del samples
        diagonal = moment.diagonal()
        diagonal += _SHRINKAGE * diagonal + _DAMPING * diagonal.mean()
        factor = torch.linalg.cholesky(moment)
        del moment, diagonal
        pivots = factor.diagonal().clone()
        # Row j holds how much of each later column's error is added to column j.
        self._shares = factor.div_(pivots).T.contiguous()
        # What an error in each column costs once the others have made up for it.
        self.importance = torch.empty_like(pivots).index_copy_(0, self._order, (pivots / pivots.mean()).square())

    def aim(self, rows: Tensor, rounded: Callable[[int, Tensor], Tensor]) -> Tensor:
        """The matrix to round in place of `rows`. `rounded` gives the nearest values for a column, by its number."""
        order, shares = self._order.tolist(), self._shares
        errors = rows.T[self._order].contiguous()
        targets = errors.clone()
        for stop in range(len(order), 0, -_COLUMNS_AT_ONCE):
            start = max(0, stop - _COLUMNS_AT_ONCE)
            targets[start:stop].addmm_(shares[start:stop, stop:], errors[stop:])
            for column in range(stop - 1, start - 1, -1):
                target = targets[column].addmv_(errors[column + 1 : stop].T, shares[column, column + 1 : stop])
                errors[column].sub_(rounded(order[column], target))
        return errors.index_copy_(0, self._order, targets).T.contiguous()
