"""A package without states, which takes a padded text of one length and a mask."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from convert_cli.calls import Call, Feed
from convert_cli.interface import Input, Interface
from convert_cli.settings import DEFAULT_LENGTH, Settings
from convert_cli.tasks.probes import COMPARED, Caller, Probe, ProbeText
from convert_cli.tasks.task import TOKENS, integers
from convert_cli.tasks.text import LOGITS, TextTask

if TYPE_CHECKING:
    from convert_cli.export.step import Step

MASK = "attentionMask"
_LONGEST_MEASURED = 512
_PREFIXES, _PREFIX_TOKENS = 28, 8192


def feed(ids: Sequence[int], mask: Sequence[int]) -> Feed:
    return {TOKENS: integers([ids]), MASK: integers([mask])}


class FixedLength(TextTask):
    name, size_option, default_size = "fixed", "length", DEFAULT_LENGTH

    @staticmethod
    def applies(settings: Settings) -> bool:
        return bool(settings.length) or not settings.has_states

    @property
    def form(self) -> str:
        return super().form.replace(",", "", 1)

    @property
    def interface(self) -> Interface:
        return Interface({"main": dict.fromkeys((TOKENS, MASK), Input("int32", (1, self.size)))}, LOGITS)

    def step(self, model: Any, function: str) -> "Step":
        from convert_cli.export.fixed_step import FixedStep

        return FixedStep(model, self.size, self.settings.last_logits)

    def notes(self, requested: Settings) -> tuple[str, ...]:
        note = f"{requested.target} has no states, which need ios18 or macos15: this package is fixed-length."
        return () if requested.length else (note,)

    def for_measuring(self, tokens: int) -> Settings:
        return self.resized(tokens) if self.size > _LONGEST_MEASURED else self.settings

    def tokens_computed(self, count: int) -> int:
        return self.size

    def calls(self, probe: Probe) -> list[Call]:
        masks = ([*(probe.mask or ())[:stop], *[0] * (self.size - stop)] for _, stop in probe.call_spans())
        return [Call(feed(probe.ids, mask), self._rows(rows)) for mask, rows in zip(masks, probe.rows(), strict=True)]

    def calls_after(self, ids: Sequence[int], cached: int, caller: Caller, at_once: bool = False) -> Iterator[Call]:
        return iter(self.calls(self._padded("", ids, 0, [len(ids) - 1])))

    def reply_stops(self, probe: Probe, end: int) -> tuple[int, ...]:
        return ()

    def probe(self, name: str, ids: Sequence[int], pad: int = 0) -> Probe:
        return self._padded(name, ids, pad, range(len(ids)))

    def own_probes(self, text: ProbeText) -> Iterator[Probe]:
        size = self.size
        # The right padding is the longer one, to outlast a sliding window and leave rows with nothing to attend to.
        counts = {"unpadded": size, "padded left": size * 5 // 8, "padded right": size * 3 // 8}
        counts["past the window"] = min(size, text.windows[-1] + 64) if text.windows else 0
        for (name, count), ids in zip(counts.items(), text.passages, strict=True):
            if count:
                yield self._padded(name, ids[:count], text.pad, text.sample(count), left=name == "padded left")
        # With --last-logits each of those gives one position, and a mean needs more than a few.
        prefixes = min(_PREFIXES, size - 1, _PREFIX_TOKENS // size) if self.settings.last_logits else 0
        for step, ids in zip(range(1, prefixes + 1), itertools.cycle(text.passages)):
            length = min(size, COMPARED) * step // (prefixes + 1)
            yield self.probe(f"first {length} tokens", ids[:length], text.pad)

    def _padded(self, name: str, ids: Sequence[int], pad: int, positions: Iterable[int], left: bool = False) -> Probe:
        before, after = (self.size - len(ids), 0) if left else (0, self.size - len(ids))
        mask = (0,) * before + (1,) * len(ids) + (0,) * after
        return Probe(name, (*[pad] * before, *ids, *[pad] * after), tuple(before + at for at in positions), mask)
