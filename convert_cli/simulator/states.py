"""Holds the contents of a program's states, and finds where in the program each state is in use."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convert_cli.calls import Repetition
from convert_cli.package.program import Block, Op, Value
from convert_cli.package.value_types import ELEMENTS, ValueType
from convert_cli.simulator.rounding import to_tensor


class State:
    """A state holds zeros until it is written. Nothing is allocated before the first read."""

    def __init__(self, declared: ValueType) -> None:
        self._type = declared
        self._tensor: Tensor | None = None

    def read(self) -> Tensor:
        if self._tensor is None:
            # numpy's zeros take no memory until they are written, and most of a cache never is.
            shape = [size or 0 for size in self._type.shape]
            self._tensor = to_tensor(np.zeros(shape, ELEMENTS[self._type.dtype].numpy))
        return self._tensor

    def write(self, data: Tensor) -> None:
        if data is not self._tensor:
            if data.shape != self._type.shape:
                raise ValueError(f"data of shape {list(data.shape)} does not fill {self._type}")
            self._tensor = data.clone()

    def repeat(self, repetition: Repetition) -> None:
        """Rows hold the layers' caches, which a batch of calls fills in turn, so only those not yet done are copied."""
        (rows,), positions = self.read(), repetition.positions
        source = rows[:, positions.start - repetition.period : positions.start]
        target = rows[:, positions.start : positions.stop]
        order = torch.arange(len(positions)) % repetition.period
        for row in (source[:, :1] != target[:, :1]).flatten(1).any(1).nonzero().flatten().tolist():
            target[row] = source[row, order]

    def clear(self) -> None:
        self._tensor = None

    def detach_views(self, frame: MutableMapping[Value, Any], values: Iterable[Value]) -> None:
        """Gives a copy to each of these values that shares the state's memory, which is about to change."""
        if self._tensor is not None:
            memory = self._tensor.untyped_storage().data_ptr()
            for value in values:
                held = frame.get(value)
                if isinstance(held, Tensor) and held.untyped_storage().data_ptr() == memory:
                    frame[value] = held.clone()


def tightened(block: Block) -> list[Op]:
    """The ops that run, with each write of a state as early and each read as late as their order allows.

    Calls that share a state run one at a time from its first read to its last write, so that span is kept short.
    """
    ops = [op for op in block.ops if not op.is_constexpr]
    place: dict[Op | None, float] = {op: index for index, op in enumerate(ops)}
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in ops:
        for value in op.uses():
            users[value].append(op)
    for state in (value for value in block.inputs if value.type.kind == "state"):
        touches = users[state]
        for index, op in enumerate(touches):
            if op.type == "write_state":
                before = [op.inputs["data"][0].producer, *touches[:index]]
                place[op] = min(place[op], max(place.get(other, -1) for other in before) + 0.25)
        for index, op in enumerate(touches):
            if op.type == "read_state" and all(other.type == "read_state" for other in touches[:index]):
                after = [*users[op.outputs[0]], *(other for other in touches[index:] if other.type != "read_state")]
                place[op] = max(place[op], min((place[other] for other in after), default=0) - 0.125)
    return sorted(ops, key=place.__getitem__)


def touches_by_state(ops: Sequence[Op]) -> dict[Value, list[int]]:
    """The positions of the ops that read or write each state."""
    touches = defaultdict(list)
    for index, op in enumerate(ops):
        for value in op.uses():
            if value.type.kind == "state":
                touches[value].append(index)
    return touches


def state_spans(ops: Sequence[Op]) -> Iterator[range]:
    """The ops from each state's first read to its last write. Calls that share the state run these one at a time."""
    return (range(places[0], places[-1] + 1) for places in touches_by_state(ops).values())


def updates_in_place(ops: Sequence[Op], last_use: dict[Value, int]) -> dict[Op, tuple[Value, list[Value]]]:
    """The `slice_update` ops that may change a state's own memory, since their result is what is written back.

    Each op maps to its state, and to the values that are still needed and might be views of the old contents.
    """
    found = {}
    for state, touches in touches_by_state(ops).items():
        for read, write in itertools.pairwise(touches):
            if (ops[read].type, ops[write].type) != ("read_state", "write_state"):
                continue
            chain = []
            source = ops[write].inputs["data"][0].producer
            while source is not None and source.type == "slice_update":
                chain.append(source)
                source = source.inputs["x"][0].producer
            if source is not ops[read]:
                continue
            derived = {state}
            for index in range(touches[0], write):
                op = ops[index]
                if op in chain:
                    needed = [value for value in derived - {state} if last_use.get(value, -1) > index]
                    update = op.inputs["update"][0]
                    if op.inputs["x"][0] in (*needed, update):
                        break
                    found[op] = state, [*needed, update] if update in derived else needed
                if not derived.isdisjoint(op.uses()):
                    derived.update(op.outputs)
    return found
