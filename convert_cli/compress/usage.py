"""What calibration learns of one matrix: enough to say how much KL an error in it adds."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Usage:
    """An error `E` adds about `sum(row_shares[i] * |held_out @ E[i]|²)` to the mean KL.

    `samples` is like `held_out` for other tokens. Values are fitted to the one and judged on the other, because error
    feedback flatters itself on the tokens that it has seen.
    """

    samples: Tensor
    held_out: Tensor
    row_shares: Tensor

    def loss(self, error: Tensor, rows: Tensor) -> float:
        """`error` is that of the rows numbered `rows`."""
        return float((error @ self.held_out.T).square_().sum(1) @ self.row_shares[rows])
