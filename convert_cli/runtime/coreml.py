"""Runs a saved package on Core ML itself, through coremltools. This has been tested only on a stand-in."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import coremltools as ct
import numpy as np
import torch

from convert_cli.calls import Feed, Run, Session, Watcher
from convert_cli.errors import ConversionError
from convert_cli.package.reader import Package
from convert_cli.simulator.batched_function import PIECE_ELEMENTS

_NEXT_STEP = "`convert inspect` lints it, and --runtime simulator checks its numbers without Core ML."

# Core ML may let go of a prediction's inputs later, on a thread of its own. If that frees them, Python crashes
# (apple/coremltools#2827). So they stay here, even past their model's life, until nothing else holds them.
_lent: list[np.ndarray] = []


class CoreML:
    name = "coreml"

    def __init__(self, package: Package, compute_units: str = "cpu-and-gpu") -> None:
        self.package = package
        self._compute_units = ct.ComputeUnit[compute_units.upper().replace("-", "_")]
        # A cache on a bound method would be a cycle, and Core ML's compiled copy would outlive the runtime.
        self._models = {package.default_function: self._load(package.default_function)}

    def model(self, function: str) -> Any:
        if function not in self._models:
            self._models[function] = self._load(function)
        return self._models[function]

    def start(self) -> Session:
        return CoreMLSession(self)

    def output_rows(
        self,
        runs: Sequence[Run],
        watchers: Mapping[str, Watcher] | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> Iterator[torch.Tensor]:
        total, done = sum(map(len, runs)), 0
        for calls in runs:
            session = self.start()
            for call in calls:
                output = self.package.function(call.function).main_output
                assert output
                # An output of one vector is one row.
                logits = np.atleast_2d(session.predict(call.feed, call.function)[output.name][0])
                done += 1
                if advance:
                    advance(done / total)
                rows, step = list(call.rows), max(1, PIECE_ELEMENTS // logits.shape[-1])
                for start in range(0, len(rows), step):
                    yield torch.from_numpy(logits[rows[start : start + step]]).float()

    def first_non_finite(self, runs: Sequence[Run]) -> None:
        """Core ML shows only a program's outputs."""

    def _load(self, function: str) -> Any:
        name = function if self.package.spec.description.functions else None
        try:
            with warnings.catch_warnings():
                # When Core ML refuses a package, coremltools warns and returns a model that cannot predict.
                warnings.filterwarnings("error", "You will not be able to run predict", RuntimeWarning)
                return ct.models.MLModel(str(self.package.path), compute_units=self._compute_units, function_name=name)
        except Exception as error:  # coremltools raises plain Exception
            raise ConversionError(f"Core ML could not load {self.package.path.name}: {error}", _NEXT_STEP) from error


class CoreMLSession:
    """One set of states. Core ML makes it from the first function that needs one."""

    def __init__(self, runtime: CoreML) -> None:
        self._runtime = runtime
        self._state: Any = None

    def predict(self, feed: Feed, function: str | None = None) -> dict[str, np.ndarray]:
        package = self._runtime.package
        name = package.function(function).name
        signature = package.signatures[name]
        arrays = signature.checked(feed)
        model = self._runtime.model(name)
        try:
            if signature.states and self._state is None:
                self._state = model.make_state()
            return model.predict(arrays, state=self._state if signature.states else None)
        except Exception as error:  # coremltools raises plain Exception
            raise ConversionError(f"Core ML could not run {package.path.name}: {error}", _NEXT_STEP) from error
        finally:
            # coremltools replaces fp16 inputs in this dictionary by fp32 copies, and lends those.
            _keep_alive(arrays.values())


def _keep_alive(arrays: Iterable[np.ndarray]) -> None:
    # Only the list holds the last array, so its reference count is that of an array that Core ML has let go.
    candidates = [*_lent, np.empty(0)]
    _lent.clear()
    counts = [sys.getrefcount(array) for array in candidates]
    _lent.extend([*(array for array, count in zip(candidates, counts, strict=True) if count > counts[-1]), *arrays])
