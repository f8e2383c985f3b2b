"""What the tasks with states share: each call takes only the new tokens."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from convert_cli.calls import Call
from convert_cli.settings import DEFAULT_CONTEXT
from convert_cli.tasks.probes import COMPARED, Caller, Probe, ProbeText
from convert_cli.tasks.text import TextTask

LONG_DECODE, FULL_CONTEXT = "long decode", "full context"
# Long texts go in by this many tokens, which bounds the memory of attention and of the logits.
_CHUNK = 256
# A longer context is filled by the last caller only.
_FILLED_BY_ALL = 512
_FILLED_WITHOUT_ATTENTION, _LONG_DECODE_TOKENS = 4096, 512
# transformers' names for the kinds of layer that carry a recurrent state from each token to the next.
_RECURRENT = {"linear_attention", "hybrid", "hybrid_sliding"}


class CachedTask(TextTask):
    size_option, default_size = "context", DEFAULT_CONTEXT
    # How many tokens each of the last calls has, when a probe fills the context.
    last_calls: Sequence[int] = (1, 1, 1, 1)

    @abstractmethod
    def call(self, caller: Caller, ids: Sequence[int], earlier: int, rows: Sequence[int]) -> Call:
        """A call with the tokens `ids`, after `earlier` tokens."""

    def calls(self, probe: Probe) -> list[Call]:
        assert probe.caller
        return [
            self.call(probe.caller, probe.ids[start:stop], probe.place(start), self._rows(rows))
            for (start, stop), rows in zip(probe.call_spans(), probe.rows(), strict=True)
        ]

    def calls_after(self, ids: Sequence[int], cached: int, caller: Caller, at_once: bool = False) -> Iterator[Call]:
        most = self.fixed_call_length or (len(ids) if at_once else _CHUNK)
        for start in range(cached, len(ids), most):
            new = ids[start : start + most]
            yield self.call(caller, new, start, self._rows([len(new) - 1]))

    def reply_stops(self, probe: Probe, end: int) -> tuple[int, ...]:
        return tuple(sorted({*probe.stops, end}))

    def probe(self, name: str, ids: Sequence[int], pad: int = 0) -> Probe:
        """Its caller depends on nothing but itself, so that adding a prompt changes no other."""
        return _fed(name, ids, self.callers[len(ids) % len(self.callers)], [1], range(len(ids)))

    def own_probes(self, text: ProbeText) -> Iterator[Probe]:
        size, passages, last = self.size, text.passages, self.callers[-1]
        # Without attention there is no cache to fill, and the package is the same at any context.
        filled = min(size, _FILLED_WITHOUT_ATTENTION) if text.layer_types == {"linear_attention"} else size
        # A prompt that is itself longer than the narrowest window, then a second chunk, then single tokens.
        past = min(size, max(40, text.windows[0] + 8 if text.windows else 0) + 24)
        for caller, ids in zip(self.callers, passages, strict=False):
            name, count = caller.capitalize(), 64 if caller == "swift" and past > COMPARED else past
            calls = [min(16, count // 3), *[1] * min(8, count // 3)]
            yield _fed(f"{name}: chunks", ids[:count], caller, calls, text.sample(count), longest=count)
            count = min(size, 12)
            yield _fed(f"{name}: one by one", passages[2][:count], caller, [1] * count, range(count))
            if caller == last or size <= _FILLED_BY_ALL:
                yield _fed(
                    f"{name}: {FULL_CONTEXT}", passages[3][:filled], caller, self.last_calls, text.sample(filled)
                )
        # A recurrent state is rounded to fp16 once in each call, so its error grows with the number of calls.
        if text.layer_types & _RECURRENT:
            count = min(size, _LONG_DECODE_TOKENS)
            yield _fed(LONG_DECODE, passages[0][:count], last, [1] * count, range(max(count // 2, count - 64), count))


def _fed(
    name: str, ids: Sequence[int], caller: Caller, last_calls: Sequence[int], positions: Iterable[int], longest: int = 0
) -> Probe:
    """A prompt, in one call if it is no longer than `longest`, and then calls of the given sizes."""
    tail = [len(ids) - taken for taken in itertools.accumulate([0, *reversed(last_calls)]) if taken < len(ids)]
    step = max(longest, _CHUNK)
    return Probe(name, tuple(ids), tuple(positions), None, caller, tuple(sorted({*range(step, tail[-1], step), *tail})))
