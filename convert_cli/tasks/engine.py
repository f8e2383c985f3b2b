"""A Core AI bundle, which the engines of apple/coreai-models call with the new tokens and the positions of all."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from convert_cli.calls import Call
from convert_cli.interface import CacheLayout, Input, Interface
from convert_cli.settings import Settings
from convert_cli.tasks.cached import CachedTask
from convert_cli.tasks.probes import Caller
from convert_cli.tasks.task import integers
from convert_cli.tasks.text import LOGITS

if TYPE_CHECKING:
    from convert_cli.export.step import Step

TOKENS, POSITIONS = "input_ids", "position_ids"


class Engine(CachedTask):
    name = "Core AI"
    has_fp16_output = True
    callers: Sequence[Caller] = ("apple",)

    @staticmethod
    def applies(settings: Settings) -> bool:
        return settings.is_core_ai

    @property
    def interface(self) -> Interface:
        inputs = dict.fromkeys((TOKENS, POSITIONS), Input("int32", (1, (1, self.size))))
        return Interface({"main": inputs}, LOGITS, CacheLayout(self.size))

    @property
    def flags(self) -> str:
        return f"{super().flags} for Core AI"

    def step(self, model: Any, function: str) -> "Step":
        from convert_cli.export.engine_step import EngineStep

        return EngineStep(model, self.size, last_logits=False)

    def call(self, caller: Caller, ids: Sequence[int], earlier: int, rows: Sequence[int]) -> Call:
        return Call({TOKENS: integers([ids]), POSITIONS: integers([range(earlier + len(ids))])}, rows)
