"""A package for the Neural Engine: a prefill and a decode function, in which no shape is flexible."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from convert_cli.calls import Call
from convert_cli.errors import InputError
from convert_cli.interface import CacheLayout, Input, Interface
from convert_cli.settings import Settings
from convert_cli.tasks.cached import CachedTask
from convert_cli.tasks.probes import Caller, Probe
from convert_cli.tasks.task import TOKENS, integers
from convert_cli.tasks.text import LOGITS

if TYPE_CHECKING:
    from convert_cli.export.step import Step

POSITION, TOKEN_COUNT = "position", "tokenCount"
_PREFILL_TOKENS = 64
_LARGEST_MEASURED = 4096


class Static(CachedTask):
    name, compute_units = "static", "cpu-and-ne"
    # Apple recommends palettes for the Neural Engine, and blocks of int4 for the GPU.
    weight_formats = ("int8", "lut6", "lut4")
    callers = ("static",)
    # The short chunk has its padding past the end of the context.
    last_calls = (3, 1, 1, 1, 1)

    def __init__(self, settings: Settings) -> None:
        if settings.length or not settings.has_states:
            raise InputError(
                "--static makes a stateful package of a language model.",
                "It needs ios18 or later, and no --length. --no-static overrides a preset.",
            )
        super().__init__(settings)
        self._counts = {"prefill": min(_PREFILL_TOKENS, self.size), "decode": 1}

    @staticmethod
    def applies(settings: Settings) -> bool:
        return settings.static

    @property
    def interface(self) -> Interface:
        def inputs(count: int) -> dict[str, Input]:
            numbers = (POSITION, TOKEN_COUNT) if self.settings.last_logits and count > 1 else (POSITION,)
            return {TOKENS: Input("int32", (1, count))} | dict.fromkeys(numbers, Input("int32", (1,)))

        functions = {function: inputs(count) for function, count in self._counts.items()}
        return Interface(functions, LOGITS, CacheLayout(self.size), for_neural_engine=True)

    def step(self, model: Any, function: str) -> "Step":
        from convert_cli.export.static_step import StaticStep

        return StaticStep(model, self._counts[function], self.size, self.settings.last_logits)

    def for_measuring(self, tokens: int) -> Settings:
        return self.resized(tokens) if self.size > _LARGEST_MEASURED else self.settings

    def call(self, caller: Caller, ids: Sequence[int], earlier: int, rows: Sequence[int]) -> Call:
        function = "decode" if len(ids) == 1 else "prefill"
        padded = [*ids, *[0] * (self._counts[function] - len(ids))]
        # Whoever holds the caches needs the count, even where the package does not take it.
        values = {TOKENS: [padded], POSITION: [earlier], TOKEN_COUNT: [len(ids)]}
        return Call({name: integers(value) for name, value in values.items()}, rows, function)

    def suited(self, probe: Probe) -> Probe:
        """Cuts each call into pieces that the prefill function takes."""
        starts = (range(start, stop, self._counts["prefill"]) for start, stop in itertools.pairwise((0, *probe.stops)))
        return super().suited(dataclasses.replace(probe, stops=(*itertools.chain(*starts), len(probe.ids))[1:]))
