"""A runtime that takes the inputs of our packages, and runs a package that another tool made."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from convert_cli.calls import Feed, NonFinite, Run, Runtime, Session, Watcher
from convert_cli.parity.foreign import ForeignInterface
from convert_cli.tasks.text import LOGITS


class ForeignRuntime:
    def __init__(self, runtime: Runtime, interface: ForeignInterface) -> None:
        self.name, self._runtime, self._interface = runtime.name, runtime, interface

    def start(self) -> Session:
        return _Session(self._runtime.start(), self._interface)

    def output_rows(
        self,
        runs: Sequence[Run],
        watchers: Mapping[str, Watcher] | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> Iterator[torch.Tensor]:
        return map(self._interface.logits, self._runtime.output_rows(self._translated(runs), None, advance))

    def first_non_finite(self, runs: Sequence[Run]) -> NonFinite | None:
        return self._runtime.first_non_finite(self._translated(runs))

    def _translated(self, runs: Sequence[Run]) -> list[Run]:
        return [[dataclasses.replace(call, feed=self._interface.feed(call.feed)) for call in calls] for calls in runs]


@dataclasses.dataclass(frozen=True)
class _Session:
    session: Session
    interface: ForeignInterface

    def predict(self, feed: Feed, function: str | None = None) -> dict[str, np.ndarray]:
        outputs = self.session.predict(self.interface.feed(feed), function)
        output = outputs[self.interface.output]
        return {LOGITS: self.interface.logits(torch.from_numpy(output).float()).numpy()}
