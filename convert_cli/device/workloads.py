"""The calls that `convert bench` makes of a package, and how it compares and times their results."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from convert_cli import tasks
from convert_cli.calls import Runtime
from convert_cli.package import manifest
from convert_cli.package.bundle import Bundle
from convert_cli.tasks.decoding import Decoder
from convert_cli.tasks.task import Task
from convert_cli.tasks.text import TextTask

_PROMPT_TOKENS, _NEW_TOKENS, _CALLS = 128, 16, 4
# The limit on the relative error of an output that is no distribution. The runtimes may round at different places.
_MOST_ERROR = 3e-2


class Generating:
    """A prompt, and then single tokens."""

    # The field of a result that holds the difference from the simulator.
    measure = "mean_kl"

    def __init__(self, task: TextTask, ids: Sequence[int], can_rewind: bool) -> None:
        self._task, self._can_rewind = task, can_rewind
        self._ids = ids[: min(task.size, _PROMPT_TOKENS + _NEW_TOKENS)]
        self._new = min(_NEW_TOKENS, len(self._ids) // 2)
        self._prompt = len(self._ids) - self._new

    def outputs(self, runtime: Runtime) -> Iterator[np.ndarray]:
        decoder = Decoder(runtime, self._task, self._can_rewind)
        return (decoder.logits_after(self._ids[:length]) for length in range(self._prompt, len(self._ids) + 1))

    def speeds(self, times: Sequence[float]) -> dict[str, float | None]:
        """`times` has the start, and the time of each output."""
        return {
            "prompt_tokens_per_second": self._prompt / (times[1] - times[0]),
            "decode_tokens_per_second": self._new / (times[-1] - times[1]) if self._new else None,
        }

    def difference(self, expected: np.ndarray, actual: np.ndarray) -> float:
        p, q = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (expected, actual))
        return float((p.exp() * (p - q)).sum(-1).mean())

    def limit(self, on_kl: float) -> float:
        return on_kl

    def __str__(self) -> str:
        return f"A prompt of {self._prompt} tokens, then {self._new} single ones"


class Answering:
    """The same call several times, for a package that keeps nothing between calls, such as an encoder."""

    measure = "error"

    def __init__(self, task: Task, ids: Sequence[int]) -> None:
        self._output = task.interface.output
        self._feed = task.sample_feed(()) or task.first_feed(np.resize(ids, task.size).tolist())

    def outputs(self, runtime: Runtime) -> Iterator[np.ndarray]:
        session = runtime.start()
        return (session.predict(self._feed)[self._output] for _ in range(_CALLS))

    def speeds(self, times: Sequence[float]) -> dict[str, float | None]:
        return {"calls_per_second": _CALLS / (times[-1] - times[0])}

    def difference(self, expected: np.ndarray, actual: np.ndarray) -> float:
        """A single score may lie near zero, so the error is relative to a length of at least 1."""
        wanted, given = (rows.reshape(len(rows), -1).astype(float) for rows in (expected, actual))
        return float((np.linalg.norm(given - wanted, axis=1) / np.linalg.norm(wanted, axis=1).clip(min=1)).max())

    def limit(self, on_kl: float) -> float:
        return _MOST_ERROR

    def __str__(self) -> str:
        return f"{_CALLS} calls with an input of shape {list(next(iter(self._feed.values())).shape)}"


Workload = Generating | Answering


def of(bundle: Bundle, ids: Sequence[int]) -> Workload:
    task = tasks.of(bundle.metadata.settings)
    if isinstance(task, TextTask):
        return Generating(task, ids, manifest.can_rewind(bundle.packages[0]))
    return Answering(task, ids)
