"""Runs a saved package on torch, on any machine. It is a model of Core ML, not Core ML."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from convert_cli.calls import Feed, NonFinite, Run, Watcher
from convert_cli.errors import ConversionError
from convert_cli.package.op_specs import violations
from convert_cli.package.program import Function, Value
from convert_cli.package.reader import Package
from convert_cli.package.value_types import ELEMENTS
from convert_cli.simulator import gathered_matmul
from convert_cli.simulator.batched_function import BatchedFunction
from convert_cli.simulator.batching import PendingCall, pending_calls, sequence_batches
from convert_cli.simulator.binding import Binder, BoundOp, Frame, run, unknown_ops
from convert_cli.simulator.constants import Constants
from convert_cli.simulator.pointwise import as_linear
from convert_cli.simulator.regions import separated
from convert_cli.simulator.rounding import rounding, to_tensor
from convert_cli.simulator.states import State

# Once a package is asked for one prediction after another, this much of its weights stays in memory.
KEPT_BYTES = 768 << 20
# Decoding a compressed weight for each token takes up to ten times as long as its product, so more of those stay.
KEPT_DECODED_BYTES = 2_000_000_000


class Simulator:
    name = "simulator"

    def __init__(self, package: Package) -> None:
        for function in package.functions.values():
            _refuse_what_cannot_run(function)
        self.package = as_linear(separated(package))
        self._constants = Constants()
        self._steps: dict[Function, list[BoundOp]] = {}
        self._kept: set[Function] = set()

    def start(self) -> "SimulatorSession":
        return SimulatorSession(self._predict)

    def output_rows(
        self,
        runs: Sequence[Run],
        watchers: Mapping[str, Watcher] | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> Iterator[Tensor]:
        watchers = watchers or {}
        batch = pending_calls(runs, self.package.default_function)
        batched = self._batched(batch, watchers)
        total, done = sum(batched[pending.function].work(pending) for pending in batch), 0.0

        def watch(pending: PendingCall, step: BoundOp) -> None:
            for value in step.op.outputs:
                if value.name in watchers:
                    watchers[value.name](pending.run, pending.number, pending.frame[value])

        def count(work: float) -> None:
            nonlocal done
            done += work
            if advance:
                advance(min(1.0, done / total))

        self._bodies(batch, batched, watch, count)
        for name, own in itertools.groupby(batch, lambda pending: pending.function):
            yield from batched[name].head(list(own), _ignore, count)

    def first_non_finite(self, runs: Sequence[Run]) -> NonFinite | None:
        batch = pending_calls(runs, self.package.default_function)
        batched = self._batched(batch, ())
        try:
            self._bodies(batch, batched, lambda pending, step: _inspect(pending.run, step, pending.frame), _ignore)
            for (number, name), own in itertools.groupby(batch, lambda pending: (pending.run, pending.function)):
                for _ in batched[name].head(list(own), functools.partial(_inspect, number), _ignore):
                    pass
        except _Found as found:
            return found.args[0]
        return None

    def _batched(self, batch: Sequence[PendingCall], watched: Collection[str]) -> dict[str, BatchedFunction]:
        functions = {pending.function: self.package.function(pending.function) for pending in batch}
        return {
            name: BatchedFunction(function, self._binder(function), watched) for name, function in functions.items()
        }

    def _bodies(
        self,
        batch: Sequence[PendingCall],
        batched: Mapping[str, BatchedFunction],
        observe: Callable[[PendingCall, BoundOp], None],
        advance: Callable[[float], None],
    ) -> None:
        """Calls to one function go together, as far as the order within each run allows."""
        order = operator.attrgetter("phase", "function")
        for sequences in sequence_batches(batch, lambda last: batched[last.function].held_bytes(last)):
            for (_, name), own in itertools.groupby(sorted(sequences, key=order), order):
                open_frame = functools.partial(self._frame, self.package.function(name))
                batched[name].body(list(own), open_frame, observe, advance)

    @torch.inference_mode()
    def _predict(self, states: dict[str, State], feed: Feed, name: str | None) -> dict[str, np.ndarray]:
        function = self.package.function(name)
        binder = self._binder(function)
        frame = self._frame(function, feed, states)
        if function not in self._steps:
            self._steps[function] = binder.block(function.body)
        elif function not in self._kept:
            self._kept.add(function)
            ops = [step.op for step in self._steps[function]]
            # Every token reads a `linear`'s weight, and only some read a given expert, so the experts come last.
            weights = [op.inputs["weight"][0] for op in ops if op.type == "linear"]
            for weight in (*weights, *(op.inputs["y"][0] for op in ops if gathered_matmul.is_fused(op))):
                self._constants.keep(weight, KEPT_DECODED_BYTES if weight.producer else KEPT_BYTES)
        run(self._steps[function], frame)
        # The outputs are copied, since a result can be a view of a state or of a constant.
        return {
            value.name: binder.tensor(value)(frame).numpy().astype(ELEMENTS[value.type.dtype].numpy, order="C")
            for value in function.body.outputs
        }

    def _binder(self, function: Function) -> Binder:
        return Binder(self._constants, function.opset)

    def _frame(self, function: Function, feed: Feed, states: dict[str, State]) -> Frame:
        arrays = self.package.signatures[function.name].checked(feed)
        frame: Frame = {}
        for value in function.body.inputs:
            if value.type.kind == "state":
                if value.name not in states:
                    states[value.name] = State(value.type)
                frame[value] = states[value.name]
            else:
                frame[value] = rounding(value.type.dtype)(to_tensor(arrays[value.name]))
        return frame


class SimulatorSession:
    """One set of states, which all of the package's functions share by name."""

    def __init__(self, predict: Callable[[dict[str, State], Feed, str | None], dict[str, np.ndarray]]) -> None:
        self._predict = predict
        self._states: dict[str, State] = {}

    def predict(self, feed: Feed, function: str | None = None) -> dict[str, np.ndarray]:
        return self._predict(self._states, feed, function)


def _refuse_what_cannot_run(function: Function) -> None:
    if unknown := unknown_ops(function.body):
        raise ConversionError(
            f"The simulator does not implement {', '.join(unknown)}.",
            "Run the package on a Mac with `--runtime coreml`.",
        )
    if broken := violations(function):
        op, reason = broken[0]
        raise ConversionError(f"Core ML would refuse the package's {op}: {reason}.")


def _ignore(*_: object) -> None:
    pass


class _Found(Exception):
    """Ends a batch at the first NonFinite."""


def _inspect(run: int, step: BoundOp, frame: Frame) -> None:
    """A mask may bring infinities in. An op is at fault for making a NaN of them, not for passing them on."""
    operands = step.op.uses() if step.op.type in ("select", "add") else ()
    masks = [value.data for value in operands if isinstance(value.data, np.ndarray)]
    for value in step.op.outputs:
        made = _severity([value], frame)
        if made > any(np.isinf(mask).any() for mask in masks) and made > _severity(step.op.uses(), frame):
            raise _Found(NonFinite(run, step.op.type, value.name, made == 2))


def _severity(values: Iterable[Value], frame: Frame) -> int:
    """2 if any of the computed values has a NaN, 1 if any has an infinity, and otherwise 0."""
    tensors = (held for held in map(frame.get, values) if isinstance(held, Tensor) and held.is_floating_point())
    return max((0 if tensor.isfinite().all() else 1 + bool(tensor.isnan().any()) for tensor in tensors), default=0)
