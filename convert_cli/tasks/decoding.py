"""Gives the logits after a growing or changing list of tokens, from a package of any form."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from convert_cli.calls import Runtime
from convert_cli.tasks.probes import Caller
from convert_cli.tasks.text import TextTask


class Decoder:
    """Owns one set of states, and feeds the package only the tokens that they do not hold yet."""

    def __init__(self, runtime: Runtime, task: TextTask, can_rewind: bool, caller: Caller = "swift") -> None:
        self._session, self._task, self._can_rewind, self._caller = runtime.start(), task, can_rewind, caller
        self._cached: list[int] = []

    def reusable(self, ids: Sequence[int]) -> int:
        """How many of the first tokens need not be fed again. The last one always is, for its logits."""
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(self._cached, ids[:-1], strict=False))))
        # A recurrent state cannot go back, so the text starts again from position 0, which clears it.
        return shared if self._can_rewind or shared == len(self._cached) else 0

    def logits_after(self, ids: Sequence[int]) -> np.ndarray:
        kept = self.reusable(ids)
        # If a call is interrupted, only this much of the states can be trusted.
        self._cached = self._cached[:kept] if self._can_rewind else []
        for call in self._task.calls_after(ids, kept, self._caller):
            logits = self._session.predict(call.feed, call.function)[self._task.interface.output]
        self._cached = list(ids) if self._task.has_states else []
        return logits[0, call.rows[0]]
