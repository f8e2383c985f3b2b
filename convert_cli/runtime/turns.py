"""The spans of a program through which calls that share a state must go one after another.

That is from a state's first read to its last write. A static package keeps every layer's cache in one state, so the
span would be the whole program. But where the program shows that its uses keep to separate rows, each set of rows has
a span of its own.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from convert_cli.package.program import Op, Value
from convert_cli.runtime.states import touches_by_state

_ROWS = 1


def turns(ops: Sequence[Op]) -> Iterator[range]:
    users: dict[Value, list[int]] = defaultdict(list)
    for index, op in enumerate(ops):
        for value in op.uses():
            users[value].append(index)
    for touches in touches_by_state(ops).values():
        for places in _by_rows(ops, touches, users) or [touches]:
            yield range(min(places), max(places) + 1)


def _by_rows(ops: Sequence[Op], touches: list[int], users: dict[Value, list[int]]) -> list[list[int]] | None:
    """The places of the ops on each set of rows. None if two sets might overlap."""
    places: dict[tuple[int, int], list[int]] = defaultdict(list)
    remaining = iter(touches)
    for read in remaining:
        if ops[read].type != "read_state" or len(slices := users[ops[read].outputs[0]]) != 1:
            return None
        op, own = ops[slices[0]], [read, *slices]
        if (rows := _rows(op, ops[read].outputs[0])) is None:
            return None
        if op.type == "slice_update":
            # Its result holds the other rows too, so it must go straight back, and nowhere else.
            own.append(write := next(remaining, read))
            if ops[write].type != "write_state" or users[op.outputs[0]] != [write]:
                return None
        places[rows] += own
    overlap = any(before[1] > after[0] for before, after in itertools.pairwise(sorted(places)))
    return None if overlap else list(places.values())


def _rows(op: Op, whole: Value) -> tuple[int, int] | None:
    is_plain = op.type in ("slice_update", "slice_by_index") and op.inputs.keys() <= {"x", "update", "begin", "end"}
    if not is_plain or op.uses().count(whole) > 1 or op.inputs["x"][0] is not whole or len(whole.type.shape) <= _ROWS:
        return None
    begin, end = (_known(op.inputs[bound][0])[_ROWS] for bound in ("begin", "end"))
    return (int(begin), int(end)) if 0 <= begin < end else None


def _known(value: Value) -> np.ndarray:
    """An integer tensor, with NaN for each element that the program's inputs may change."""
    if isinstance(value.data, np.ndarray):
        return value.data.astype(float)
    op = value.producer
    if op is None or op.type not in ("add", "mul") or None in value.type.shape:
        return np.full([size or 1 for size in value.type.shape], np.nan)
    x, y = (_known(op.inputs[operand][0]) for operand in "xy")
    return x + y if op.type == "add" else np.where((x == 0) | (y == 0), 0, x * y)
