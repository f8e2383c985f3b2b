"""The default package: it takes any number of new tokens, and a mask whose width tells how many came before."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from convert_cli.calls import Call, Feed, Repetition
from convert_cli.interface import CacheLayout, Input, Interface
from convert_cli.settings import Settings
from convert_cli.tasks.cached import CachedTask
from convert_cli.tasks.probes import Caller, Probe
from convert_cli.tasks.task import TOKENS, integers
from convert_cli.tasks.text import LOGITS

if TYPE_CHECKING:
    from convert_cli.export.step import Step

MASK = "causalMask"


def feed(caller: Caller, ids: Sequence[int], earlier: int) -> Feed:
    seen = earlier + len(ids)
    if caller == "swift":
        mask = np.zeros((1, seen + 1), np.float16)
    else:
        mask = np.triu(np.full((len(ids), seen), -np.inf, np.float16), earlier + 1)
    return {TOKENS: integers([ids]), MASK: mask[None, None]}


class Stateful(CachedTask):
    name = "stateful"
    callers: Sequence[Caller] = ("apple", "swift")
    can_skip = True

    @staticmethod
    def applies(settings: Settings) -> bool:
        return settings.has_states

    @property
    def interface(self) -> Interface:
        # swift-transformers' mask is one wider than the tokens seen, so it skips position 0 and needs one more.
        new, seen = (1, self.size), (1, self.size + 1)
        inputs = {TOKENS: Input("int32", (1, new)), MASK: Input("fp16", (1, 1, new, seen))}
        return Interface({"main": inputs}, LOGITS, CacheLayout(self.size + 1))

    def step(self, model: Any, function: str) -> "Step":
        from convert_cli.export.stateful_step import StatefulStep

        return StatefulStep(model, self.size, self.settings.last_logits)

    def calls(self, probe: Probe) -> list[Call]:
        calls = super().calls(probe)
        for gap in probe.gaps:
            number, end = probe.stops.index(gap.before) + 1, probe.place(gap.before) + (probe.caller == "swift")
            repetition = Repetition(range(end - gap.count, end), gap.period)
            calls[number] = dataclasses.replace(calls[number], repetition=repetition)
        return calls

    def call(self, caller: Caller, ids: Sequence[int], earlier: int, rows: Sequence[int]) -> Call:
        return Call(feed(caller, ids, earlier), rows)
