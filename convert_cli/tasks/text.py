"""What the forms of a causal language model share: they give logits, and the gate compares those on probes."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from convert_cli.calls import Call, Feed
from convert_cli.progress import Progress
from convert_cli.settings import GENERATION, GateOptions, Settings
from convert_cli.tasks.probes import Caller, Probe, ProbeText
from convert_cli.tasks.task import Task

if TYPE_CHECKING:
    from convert_cli.parity.gate import Gate
    from convert_cli.source.model import Source

# swift-transformers looks for this name.
LOGITS = "logits"


class TextTask(Task):
    purpose = GENERATION
    # The kinds of app that call it. The last reaches the furthest into the cache.
    callers: Sequence[Caller] = ()
    # Whether its calls can cross the gaps of a probe.
    can_skip = False

    @abstractmethod
    def calls(self, probe: Probe) -> list[Call]: ...

    @abstractmethod
    def probe(self, name: str, ids: Sequence[int], pad: int = 0) -> Probe:
        """A probe that is compared at every token."""

    @abstractmethod
    def own_probes(self, text: ProbeText) -> Iterator[Probe]:
        """The probes for what can go wrong in this form alone."""

    @abstractmethod
    def calls_after(self, ids: Sequence[int], cached: int, caller: Caller, at_once: bool = False) -> Iterator[Call]:
        """Calls whose last gives the logits after `ids`, when the states hold the first `cached` tokens.

        Many tokens go in by chunks, unless they are wanted `at_once` and the package can take them so.
        """

    @abstractmethod
    def reply_stops(self, probe: Probe, end: int) -> tuple[int, ...]:
        """Where the calls of a probe end, once a reply has made it `end` tokens long."""

    def fitted(self, source: "Source") -> Settings:
        from convert_cli.source import configuration

        configuration.require_no_head(source.config, source.base)
        return super().fitted(source)

    def gate(self, options: GateOptions, progress: Progress) -> "Gate[Any, Any]":
        from convert_cli.parity.text_gate import TextGate

        return TextGate(self, options, progress)

    @property
    def form(self) -> str:
        return super().form + ", last logits" * self.settings.last_logits

    @property
    def flags(self) -> str:
        return super().flags + " --static" * self.settings.static + " --last-logits" * self.settings.last_logits

    def first_feed(self, ids: Sequence[int]) -> Feed:
        return next(self.calls_after(ids, 0, "apple", at_once=True)).feed

    def tokens_computed(self, count: int) -> int:
        """How many tokens the package computes when a call gives it `count`."""
        return count

    def suited(self, probe: Probe) -> Probe:
        """With --last-logits a package answers for only the last token of each call."""
        ends = tuple(stop - 1 for stop in probe.stops) or probe.positions[-1:]
        return dataclasses.replace(probe, positions=ends) if self.settings.last_logits else probe

    def with_reply(self, probe: Probe, draft: Sequence[int]) -> Probe:
        """`draft` is the reply without its last token, which is predicted and never fed."""
        start = probe.positions[-1] + 1
        end = start + len(draft)
        one_by_one = (*(probe.stops or [start]), *range(start + 1, end + 1))
        longer = dataclasses.replace(
            probe,
            ids=(*probe.ids[:start], *draft, *probe.ids[end:]),
            positions=(*probe.positions, *range(start, end)),
            mask=probe.mask and (1,) * end + probe.mask[end:],
            stops=one_by_one if self.settings.last_logits else self.reply_stops(probe, end),
            reply_start=start - 1,
        )
        return self.suited(longer)

    def _rows(self, rows: Sequence[int]) -> Sequence[int]:
        """The rows of the output that hold these positions of a call."""
        return [0] * len(rows) if self.settings.last_logits else rows
