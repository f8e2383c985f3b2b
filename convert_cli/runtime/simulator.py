"""Runs a saved package on torch, on any machine. It is a model of Core ML, not Core ML."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from convert_cli.errors import ConversionError
from convert_cli.package.op_specs import violations
from convert_cli.package.program import Function
from convert_cli.package.reader import Package
from convert_cli.package.value_types import ELEMENTS
from convert_cli.runtime.constants import Constants
from convert_cli.runtime.interface import Feed, NonFinite, Run, Watcher
from convert_cli.runtime.kernels.registry import KERNELS
from convert_cli.runtime.rounding import rounding, to_tensor
from convert_cli.runtime.states import State
from convert_cli.runtime.steps import STRUCTURAL_OPS, Binder, Frame, Step, run


class Simulator:
    name = "simulator"

    def __init__(self, package: Package) -> None:
        for function in package.functions.values():
            _refuse_what_cannot_run(function)
        self.package = package
        self._constants = Constants()
        self._steps = functools.cache(self._bind)

    def start(self) -> "SimulatorSession":
        return SimulatorSession(self)

    def _bind(self, function: Function) -> list[Step]:
        return Binder(self._constants, function.opset).block(function.body)

    def _frame(self, function: Function, feed: Feed, states: dict[str, State]) -> Frame:
        arrays = self.package.signatures[function.name].checked(feed)
        frame: Frame = {}
        for value in function.body.inputs:
            if value.type.kind == "state":
                frame[value] = states.setdefault(value.name, State(value.type))
            else:
                frame[value] = rounding(value.type.dtype)(to_tensor(arrays[value.name]))
        return frame

    @torch.no_grad()
    def logits(
        self,
        runs: Sequence[Run],
        watchers: Mapping[str, Watcher] | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> Iterator[torch.Tensor]:
        function = self.package.function()
        pieces = []
        for number, calls in enumerate(runs):
            states: dict[str, State] = {}
            for index, call in enumerate(calls):
                frame = self._frame(function, call.feed, states)
                for step in self._steps(function):
                    step.execute(frame)
                    for value in step.op.outputs:
                        if watchers and value.name in watchers:
                            watchers[value.name](number, index, frame[value])
                    for value in step.dead:
                        del frame[value]
                (logits,) = (frame[value] for value in function.body.outputs if value.name == "logits")
                pieces.append(logits[0, list(call.rows)].float())
            if advance:
                advance((number + 1) / len(runs))
        yield from (piece for piece in pieces if len(piece))

    def first_non_finite(self, runs: Sequence[Run]) -> NonFinite | None:
        function = self.package.function()
        for number, calls in enumerate(runs):
            states: dict[str, State] = {}
            for call in calls:
                frame = self._frame(function, call.feed, states)
                for step in self._steps(function):
                    step.execute(frame)
                    for value in step.op.outputs:
                        if not frame[value].isfinite().all():
                            return NonFinite(number, step.op.type, value.name, bool(frame[value].isnan().any()))
                    for value in step.dead:
                        del frame[value]
        return None


class SimulatorSession:
    """One set of states, which all of the package's functions share by name."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._states: dict[str, State] = {}

    @torch.inference_mode()
    def predict(self, feed: Feed, function: str | None = None) -> dict[str, np.ndarray]:
        simulator = self._simulator
        chosen = simulator.package.function(function)
        frame = simulator._frame(chosen, feed, self._states)
        run(simulator._steps(chosen), frame)
        binder = Binder(simulator._constants, chosen.opset)
        return {
            value.name: binder.tensor(value)(frame).numpy().astype(ELEMENTS[value.type.dtype].numpy, order="C")
            for value in chosen.body.outputs
        }


def _refuse_what_cannot_run(function: Function) -> None:
    unknown = {op.type for op in function.body.walk()} - KERNELS.keys() - STRUCTURAL_OPS
    if unknown:
        raise ConversionError(
            f"The simulator does not implement {', '.join(sorted(unknown))}.",
            "Run the package on a Mac with `--runtime coreml`.",
        )
    for op, reason in violations(function):
        raise ConversionError(f"Core ML would refuse the package's {op}: {reason}.")
