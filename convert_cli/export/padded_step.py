"""The module that is exported for a package that answers a padded text with one vector, around a task's function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convert_cli.export import masks, sizes
from convert_cli.export.step import Step


class PaddedStep(Step):
    def __init__(
        self, model: Any, compute: Callable[..., Tensor], lengths: Sequence[int], mask_count: int, is_static: bool
    ) -> None:
        """`compute` takes the model, the tokens and then the masks, of which the first tells the padding."""
        super().__init__(model, lengths[-1], last_logits=False)
        self._compute, self._lengths, self._mask_count = compute, lengths, mask_count
        self.fuses_attention = not is_static

    def forward(self, ids: Tensor, given: list[Tensor]) -> Tensor:
        for mask in given:
            torch._check(mask.shape[1] == ids.shape[1])
        with masks.built_directly(given[0], lambda positions: given[0].bool()):
            return self._compute(self.model, ids, *given)

    def example(self, largest: bool = False) -> tuple[Any, ...]:
        ids, *given = (torch.ones(1, self.size, dtype=torch.int32) for _ in range(1 + self._mask_count))
        return ids, given

    def dynamic_shapes(self) -> Any:
        flexible = {1: torch.export.Dim.AUTO}
        return (flexible, [flexible] * self._mask_count) if len(self._lengths) > 1 else None

    def check_trace(self, inputs: list[Node]) -> None:
        if len(self._lengths) > 1:
            sizes.check_guards(inputs[:1], [(length,) for length in self._lengths])
