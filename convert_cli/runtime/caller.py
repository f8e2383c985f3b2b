"""Does what an app must do for a static package: holds its caches, and writes each call's new rows to them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convert_cli.calls import Feed
from convert_cli.errors import InputError
from convert_cli.package import held_caches
from convert_cli.package.features import Feature, Signature
from convert_cli.package.held_caches import HeldCache
from convert_cli.package.program import Function, Op, Value
from convert_cli.package.reader import Package
from convert_cli.package.value_types import ValueType
from convert_cli.tasks.static import POSITION, TOKEN_COUNT

_ROW_AXIS = 2


class Caches:
    """The arrays of one text, for a runtime that makes one call at a time."""

    def __init__(self, package: Package) -> None:
        self._caches = _checked(package)
        self.arrays = {cache.input: np.zeros(package.inputs[cache.input].shape, np.float16) for cache in self._caches}

    def store(self, feed: Feed, outputs: Mapping[str, np.ndarray]) -> None:
        for cache in self._caches:
            position, count = int(feed[POSITION][0]), int(feed[TOKEN_COUNT][0])
            rows = np.arange(count)[-cache.slots :]
            self.arrays[cache.input][:, :, (position + rows) % cache.slots] = outputs[cache.output][:, :, rows]


def in_program(package: Package) -> Package:
    """The package with its caller's work as further ops, on states.

    The simulator takes many calls through a layer together, so it cannot wait for the end of one to start the next.
    The result takes the number of real tokens, whether or not the package itself does.
    """
    caches, functions, signatures = _checked(package), {}, {}
    count = Feature(TOKEN_COUNT, np.dtype(np.int32), (1,), ((1, 1),))
    for name, signature in package.signatures.items():
        functions[name] = _Writer(package.functions[name], caches).function
        inputs = {key: one for key, one in signature.inputs.items() if all(key != cache.input for cache in caches)}
        outputs = {key: one for key, one in signature.outputs.items() if all(key != cache.output for cache in caches)}
        signatures[name] = Signature(inputs | {TOKEN_COUNT: count}, outputs, signature.states)
    return dataclasses.replace(package, functions=functions, signatures=signatures)


def _checked(package: Package) -> tuple[HeldCache, ...]:
    caches = held_caches.of(package)
    for signature in package.signatures.values():
        for cache in caches:
            held = signature.inputs.get(cache.input)
            if not held or held.shape[_ROW_AXIS:-1] != (cache.slots,) or cache.output not in signature.outputs:
                raise InputError(f"{package.path} does not have the cache {cache.input}.", "Convert the model again.")
    return caches


class _Writer:
    def __init__(self, function: Function, caches: Sequence[HeldCache]) -> None:
        body = function.body
        given = {TOKEN_COUNT: Value(TOKEN_COUNT, ValueType("int32", (1,)))} | {x.name: x for x in body.inputs}
        results = {x.name: x for x in body.outputs}
        held = {given.pop(cache.input): results[cache.output] for cache in caches}
        self._position, self._count = given[POSITION], given[TOKEN_COUNT]
        self._ops: list[Op] = []
        self._indices: dict[int, tuple[Value, Value]] = {}
        inputs = list(given.values())
        for op in body.ops:
            # Each reader has a copy of its own, so that no call keeps a whole cache from one reader to the next.
            contents = {}
            for cache in (x for x in op.uses() if x in held):
                inputs.append(Value(f"{cache.name} {len(inputs)}", dataclasses.replace(cache.type, kind="state")))
                contents[cache] = self._read_and_write(inputs[-1], cache.type, held[cache])
            operands = {name: tuple(contents.get(x, x) for x in values) for name, values in op.inputs.items()}
            self._ops.append(dataclasses.replace(op, inputs=operands) if contents else op)
        outputs = tuple(x for x in body.outputs if x not in held.values())
        body = dataclasses.replace(body, inputs=tuple(inputs), ops=tuple(self._ops), outputs=outputs)
        self.function = dataclasses.replace(function, body=body)

    def _read_and_write(self, state: Value, kind: ValueType, new: Value) -> Value:
        rows, slots = self._rows_and_slots(kind.shape[_ROW_AXIS] or 0)
        before = self._add("read_state", kind, input=state)
        real = ValueType(kind.dtype, (*kind.shape[:_ROW_AXIS], None, kind.shape[-1]))
        written = self._add("gather", real, x=new, indices=rows, axis=_ROW_AXIS, batch_dims=0)
        after = self._add("scatter", kind, data=before, indices=slots, updates=written, axis=_ROW_AXIS, mode="update")
        self._ops.append(Op("write_state", {"input": (state,), "data": (after,)}, ()))
        return before

    def _rows_and_slots(self, slots: int) -> tuple[Value, Value]:
        """The real tokens' rows, or as many of the last as the cache holds, and where they go."""
        if slots not in self._indices:
            scalar, vector = ValueType("int32", ()), ValueType("int32", (None,))
            count = self._add("squeeze", scalar, x=self._count)
            first = self._add("maximum", scalar, x=self._add("sub", scalar, x=count, y=slots), y=0)
            rows = self._add("range_1d", vector, start=first, end=count, step=1)
            positions = self._add("add", vector, x=rows, y=self._position)
            self._indices[slots] = rows, self._add("mod", vector, x=positions, y=slots)
        return self._indices[slots]

    def _add(self, kind: str, result: ValueType, **operands: Any) -> Value:
        self._ops.append(op := Op(kind, {name: (_value(x),) for name, x in operands.items()}, ()))
        op.outputs = (Value(f"caller_{kind}_{len(self._ops)}", result, producer=op),)
        return op.outputs[0]


def _value(x: Value | int | str) -> Value:
    if isinstance(x, Value):
        return x
    is_text = isinstance(x, str)
    return Value("", ValueType("string" if is_text else "int32", ()), np.array(x, None if is_text else np.int32))
