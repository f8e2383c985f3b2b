"""Changes of basis for a matrix, which make it easier to round, and the way back that the gate takes.

A package records only which steps were taken, so what each step computes must never change.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from convert_cli.source import deferred
from convert_cli.source.deferred import Deferred, RowWise

# A larger rotation is the Kronecker product of two small ones, which mixes as well and takes far less work.
_LARGEST_DENSE = 64
_WHITENING_ROWS = 8192


@functools.cache
def _orthogonal(size: int, seed: int) -> Tensor:
    # numpy keeps this generator's stream fixed for good, and the signs make the factorisation unique.
    q, r = np.linalg.qr(np.random.RandomState(seed).standard_normal((size, size)))
    return torch.from_numpy(q * np.sign(r.diagonal())).float()


def rotate(x: Tensor, size: int | None = None, back: bool = False) -> Tensor:
    """Applies one fixed random rotation to each `size` values along the last axis, or to all of them."""
    size = size or x.shape[-1]
    outer = 1 if size <= _LARGEST_DENSE else next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    left, right = _orthogonal(outer, 0), _orthogonal(size // outer, 1)
    mixed = x.reshape(-1, outer, size // outer).float() @ (right.T if back else right)
    return (mixed if outer == 1 else (left if back else left.T) @ mixed).reshape(x.shape)


def whitening(table: Tensor) -> Tensor:
    """A symmetric matrix that shrinks the directions that all rows share, and keeps the rows' mean square.

    It is the fourth root of their inverse second moment. The square root would magnify what is left of the errors.
    """
    count = min(len(table), _WHITENING_ROWS)
    rows = deferred.rows(table, torch.arange(count) * len(table) // count).double()
    sizes, directions = torch.linalg.eigh(rows.T @ rows)
    sizes = sizes / sizes.mean()
    factors = (sizes + 0.01) ** -0.25
    return ((directions * factors) @ directions.T / (sizes * factors.square()).mean().sqrt()).float()


@dataclass(frozen=True, eq=False)
class Basis:
    """The steps are listed in the order taken."""

    # The columns are multiplied by a norm's gain, and then by a whitening matrix.
    gain: Tensor | None = None
    whitening: Tensor | None = None
    # The columns are rotated in groups of this many.
    rotated_columns: int = 0
    rotated_rows: bool = False

    def of(self, matrix: Tensor, back: bool = False) -> Deferred:
        """The matrix in this basis, or with `back` the matrix that would become this one."""
        changed = Deferred(RowWise(_rows, (matrix, self, back)), matrix.shape, torch.float32)
        changed.is_head = getattr(matrix, "is_head", False)
        return changed

    def inputs(self, x: Tensor) -> Tensor:
        """What the changed matrix must be given in the place of `x`."""
        x = self._without_scaling(x)
        return rotate(x, self.rotated_columns) if self.rotated_columns else x

    def columns(self, rows: Tensor, back: bool = False) -> Tensor:
        if back:
            return self._without_scaling(rotate(rows, self.rotated_columns, back) if self.rotated_columns else rows)
        rows = rows if self.gain is None else rows * deferred.whole(self.gain)
        rows = rows if self.whitening is None else rows @ self.whitening
        return rotate(rows, self.rotated_columns) if self.rotated_columns else rows

    def _without_scaling(self, x: Tensor) -> Tensor:
        # No matrix has both a gain and a whitening, so their order does not matter.
        x = x if self.whitening is None else x @ _inverse(self.whitening)
        return x if self.gain is None else x / deferred.whole(self.gain)


@functools.lru_cache(1)
def _inverse(matrix: Tensor) -> Tensor:
    return matrix.double().inverse().float()


def _rows(index: Tensor, matrix: Tensor, basis: Basis, back: bool) -> Tensor:
    rows = _with_rotated_rows(basis, matrix, back)[index] if basis.rotated_rows else deferred.rows(matrix, index)
    return basis.columns(rows.float(), back)


# Each row depends on all the others, and a matrix is read a piece at a time.
@functools.lru_cache(1)
def _with_rotated_rows(basis: Basis, matrix: Tensor, back: bool) -> Tensor:
    result = deferred.rows(matrix, torch.arange(len(matrix))).float()
    for columns in result.split(max(1, deferred.PIECE_ELEMENTS // len(result)), 1):
        columns.copy_(rotate(columns.T, back=back).T)
    return result
