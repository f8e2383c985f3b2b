"""The module that is exported for a static package, which has a cache and, for the Neural Engine, only fixed shapes."""

from typing import Any

import torch
from torch.fx import Graph, Node

from convert_cli.errors import ConversionError
from convert_cli.export import rotary
from convert_cli.export.cache import CachePositions, States
from convert_cli.export.step import Step, cache_argument


class StaticStep(Step):
    """Takes `count` tokens and the position of the first. Attention reads a layer's whole cache, and then those tokens.

    A cache has a slot for each token of the context, or of a sliding layer's window, and position p lies in slot
    `p % slots`. A short chunk is padded on the right, where no real token sees it. `export/held_caches.py` later makes
    the caches inputs.
    """

    is_cached = True
    # Fused attention is reported faulty on the Neural Engine (pytorch/executorch#16057).
    fuses_attention = False

    def __init__(self, model: Any, count: int, context: int, last_logits: bool) -> None:
        super().__init__(model, context, last_logits and count > 1)
        self.count, self.states = count, States(model, context)
        if self.states.recurrent:
            raise ConversionError(
                "--static pads a short chunk, and this model's convolution or recurrent states would keep the padding.",
                "Leave out --static.",
            )

    def forward(self, ids: torch.Tensor, position: torch.Tensor, real: Any = None) -> torch.Tensor:
        begin, windows = position[0], {None: self.size} | {size: size for size in sorted(self.states.windows.values())}
        reach = {window: self._reach(begin, slots) for window, slots in windows.items()}
        filled = torch.cat([torch.arange(self.size) < begin, torch.ones(self.count, dtype=torch.bool)])
        return self.logits(
            lambda: real - 1,
            lambda cache_positions: None,
            input_ids=ids.long(),
            # Models with ALiBi count positions along this mask. With sliding windows it is left out, because
            # transformers cannot slice it at a computed position.
            attention_mask=None if self.states.windows else filled.long()[None],
            # The padding can lie past the end of a table of positions.
            position_ids=self.position_ids(self.count, position).clamp(max=self.first_position + self.size - 1),
            use_cache=True,
            **{cache_argument(self.model): self.states.cache(reach)},
        )

    def _reach(self, begin: torch.Tensor, slots: int) -> CachePositions:
        # A slot holds the latest earlier position that falls in it. An empty one counts as lying in the future.
        held = torch.arange(slots)
        if slots < self.size:
            held = held + (begin + (slots - 1 - held)) // slots * slots - slots
        held = torch.where((held >= 0) & (held < begin), held, self.size + self.count)
        keys = torch.cat([held, torch.arange(self.count) + begin])
        span = slots + self.count
        return CachePositions(slots, span, 0, span, first_token=begin, key_offsets=keys - torch.arange(span))

    def example(self, largest: bool = False) -> tuple[Any, ...]:
        shapes = [(1, self.count), (1,), (1,)][: 2 + self.last_logits]
        return tuple(torch.ones(shape, dtype=torch.int32) for shape in shapes)

    def finish(self, graph: Graph, inputs: list[Node]) -> None:
        self.states.check_use(graph)
        rotary.tabulate(graph, inputs[1], self.count, self.size + self.count)
