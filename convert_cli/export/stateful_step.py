"""The module that is exported for the default package, which caches keys and values and takes any number of tokens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import Graph, Node

from convert_cli.export import positions, sizes
from convert_cli.export.cache import FLAG, TEXT_START, CachePositions, States
from convert_cli.export.step import Step, cache_argument


class StatefulStep(Step):
    """Uses only the shape of the caller's mask, whose width is the cache position after the last new token.

    swift-transformers' mask is one wider than the tokens seen, so it never writes cache position 0. To the model that
    is one token of left padding, and the model builds its own masks for it.

    The number of positions that a sliding layer reads is exported as the length of an input in `spans`, so that torch
    need not reason about a minimum. `sizes.define` later computes it and drops that input.
    """

    is_cached = True
    # A subclass may take further inputs with an entry for each token. This is the axis of the tokens in each.
    token_axes: tuple[int, ...] = ()

    def __init__(self, model: Any, context: int, last_logits: bool) -> None:
        super().__init__(model, context, last_logits)
        self.states = States(model, context + 1)
        self.windows = sorted(set(self.states.windows.values()))

    def add_states(self, faked: Callable[[], AbstractContextManager[Any]]) -> None:
        if self.states.recurrent:
            used = self.states.stock_cache()
            with faked():
                ids = torch.ones(1, 2, dtype=torch.long)
                self.model(input_ids=ids, use_cache=True, **{cache_argument(self.model): used})
            self.states.add_recurrent(used)

    def per_token_example(self, count: int) -> list[torch.Tensor]:
        return []

    def given(self, per_token: list[torch.Tensor], begin: int, end: int) -> AbstractContextManager[dict[str, Any]]:
        """Passes the further inputs to the model: by hooks while it is open, and as the arguments that it gives."""
        return nullcontext({})

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, per_token: list[torch.Tensor], spans: list[torch.Tensor]
    ) -> torch.Tensor:
        count, end = ids.shape[1], mask.shape[3]
        for further, axis in zip(per_token, self.token_axes, strict=True):
            # Comparing the two sizes also makes them one symbol in the export.
            assert further.shape[axis] == count
        begin = end - count
        first = TEXT_START(self.states.get_buffer(FLAG), begin, count, mask)
        seen = {None: end} | {window: span.shape[0] for window, span in zip(self.windows, spans, strict=True)}
        reach = {window: CachePositions(begin, end, end - span, span) for window, span in seen.items()}
        continues = (first < begin).float() if self.states.recurrent else None
        inputs = {
            "input_ids": ids.long(),
            "attention_mask": (torch.arange(end) >= first).long()[None] if self.states.names else None,
            "position_ids": self.position_ids(count, begin - first),
            "use_cache": True,
            cache_argument(self.model): self.states.cache(reach, continues),
        }
        with self.given(per_token, begin, end) as more:
            return self.logits(lambda: torch.full([1], count - 1), lambda keys: keys >= first, **inputs | more)

    def example(self, largest: bool = False) -> tuple[Any, ...]:
        count, end = (self.size - 1, self.size + 1) if largest else (5, 11 + len(self.windows))
        spans = self._spans(count, end) if largest else range(7, 7 + len(self.windows))
        ids, mask = torch.ones(1, count, dtype=torch.int32), torch.zeros(1, 1, 1, end)
        return ids, mask, self.per_token_example(count), [torch.zeros(span) for span in spans]

    def dynamic_shapes(self) -> Any:
        auto = torch.export.Dim.AUTO
        return {1: auto}, {3: auto}, [{axis: auto} for axis in self.token_axes], [{0: auto} for _ in self.windows]

    def check_trace(self, inputs: list[Node]) -> None:
        sizes.check_guards(self._sized(inputs), self._checked_sizes())

    def define_sizes(self, graph: Graph, inputs: list[Node]) -> None:
        sizes.define(graph, self._sized(inputs), self.windows)

    def finish(self, graph: Graph, inputs: list[Node]) -> None:
        positions.count_from_text_start(graph, inputs[1])
        self.states.check_use(graph)

    def _sized(self, inputs: list[Node]) -> list[Node]:
        """The inputs that each bring a size of their own."""
        return [*inputs[:2], *inputs[2 + len(self.token_axes) :]]

    def _checked_sizes(self) -> Iterator[tuple[int, ...]]:
        """The sizes at which the trace is checked, each as the token count, the mask's width and the spans.

        They follow the edges of the declared range, and a line across it. They start at two tokens, because
        torch.export traces a size as at least 2. The gate covers single tokens.
        """
        most = self.size
        for n in range(2, most + 1):
            for count, end in ((n, n), (n, n + 1), (n, most + 1), (2, n), (n, (n + most) // 2 + 1)):
                yield count, end, *self._spans(count, end)

    def _spans(self, count: int, end: int) -> list[int]:
        return [min(end, count + window - 1) for window in self.windows]
