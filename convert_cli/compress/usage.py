"""What calibration learns of one matrix: enough to say how much KL an error in it adds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convert_cli.compress import products

_HELD_OUT_EVERY = 8


@dataclass(frozen=True)
class Usage:
    """An error `E` adds about `sum(row_shares[i] * |held_out @ E[i]|²)` to the mean KL.

    `samples` is like `held_out` for other tokens. Values are fitted to the one and judged on the other, because error
    feedback flatters itself on the tokens that it has seen.
    """

    # In bf16, which halves the largest thing that calibration holds.
    samples: Tensor
    held_out: Tensor
    row_shares: Tensor

    def loss(self, error: Tensor, rows: Tensor) -> float:
        """`error` is that of the rows numbered `rows`."""
        return float(products.forward(error, self.held_out).square_().sum(1) @ self.row_shares[rows])


class Tally:
    """Gathers a matrix's `Usage` from its uses on some number of tokens, which come in sequences."""

    def __init__(self, rows: int, tokens: int, sequences: int) -> None:
        self._tokens, self._sequences = tokens, sequences
        self._samples: list[Tensor] = []
        self._held_out: list[Tensor] = []
        self._rows = torch.zeros(rows)

    def add_product(self, inputs: Tensor, gradient: Tensor, sequences: range) -> None:
        """A token counts by how much the predictions depend on the result for it."""
        squares = gradient.square()
        self._rows += inputs.square().sum(1) @ squares
        self._add(inputs * squares.sum(1, keepdim=True).sqrt_(), sequences)

    def add_lookup(self, ids: Tensor, gradient: Tensor, sequences: range) -> None:
        """An error in a row meets the gradient as an error in a product's row meets the input."""
        self._rows.index_add_(0, ids, gradient.square().sum(1))
        self._add(gradient, sequences)

    def _add(self, samples: Tensor, sequences: range) -> None:
        for number, part in zip(sequences, samples.tensor_split(len(sequences)), strict=True):
            is_held_out = number % _HELD_OUT_EVERY == _HELD_OUT_EVERY // 2
            (self._held_out if is_held_out else self._samples).append(part.bfloat16())

    def usage(self) -> Usage | None:
        """None if the matrix had no effect on the calibration text, or no finite one."""
        total = self._rows.sum()
        if not (self._samples and self._held_out and 0 < total < torch.inf):
            return None
        held_sequences = len(range(_HELD_OUT_EVERY // 2, self._sequences, _HELD_OUT_EVERY))
        held_tokens = self._tokens * held_sequences / self._sequences
        held_out = torch.cat(self._held_out).float() / (2 * held_tokens) ** 0.5
        return Usage(torch.cat(self._samples), held_out, self._rows / total)
