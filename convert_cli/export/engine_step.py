"""The module that is exported for Core AI, with the inputs that the engines of apple/coreai-models give."""

from typing import Any

import torch
from torch.fx import Graph, Node

from convert_cli.export.cache import CachePositions
from convert_cli.export.stateful_step import StatefulStep
from convert_cli.export.step import cache_argument


class EngineStep(StatefulStep):
    """Uses only the length of `position_ids`, which count all the tokens so far. A text starts at cache position 0."""

    def forward(self, ids: torch.Tensor, position_ids: torch.Tensor, spans: list[torch.Tensor]) -> torch.Tensor:  # type: ignore[override,unused-ignore]
        count, end = ids.shape[1], position_ids.shape[1]
        begin = end - count
        first = torch.full([1], begin)
        seen = {None: end} | {window: span.shape[0] for window, span in zip(self.windows, spans, strict=True)}
        reach = {window: CachePositions(begin, end, end - span, span) for window, span in seen.items()}
        continues = (first > 0).float() if self.states.recurrent else None
        return self.logits(
            lambda: torch.full([1], count - 1),
            lambda cache_positions: None,
            input_ids=ids.long(),
            attention_mask=torch.ones(1, end, dtype=torch.long) if self.states.names else None,
            position_ids=self.position_ids(count, first),
            use_cache=True,
            **{cache_argument(self.model): self.states.cache(reach, continues)},
        )

    def example(self, largest: bool = False) -> tuple[Any, ...]:
        count, end = (self.size - 1, self.size) if largest else (5, 11 + len(self.windows))
        spans = self._spans(count, end) if largest else range(7, 7 + len(self.windows))
        return *(torch.ones(1, n, dtype=torch.int32) for n in (count, end)), [torch.zeros(span) for span in spans]

    def dynamic_shapes(self) -> Any:
        auto = torch.export.Dim.AUTO
        return {1: auto}, {1: auto}, [{0: auto} for _ in self.windows]

    def finish(self, graph: Graph, inputs: list[Node]) -> None:
        self.states.check_use(graph)
