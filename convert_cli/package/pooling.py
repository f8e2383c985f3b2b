"""Moves all the caches of a static package into one state. With more, the Neural Engine is reported to fail.

The state is `[1, rows, slots, width]`. Each cache has a row for each of its heads, and a narrow one leaves the last
columns unused. Layers share a template, so this comes after the stitching, when a package's caches are known.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from coremltools.converters.mil.backend.mil import helper
from coremltools.proto import MIL_pb2

from convert_cli.package import names
from convert_cli.package.pruning import prune
from convert_cli.package.stitch import Stitched

# At most what this adds to a function for each cache.
BYTES_PER_CACHE = 1400


def pool(functions: Sequence[Stitched], name: str, numbers: Iterator[int]) -> None:
    """All the functions of one package, which share the state `name`. `numbers` keeps the values' names apart."""
    boxes, rows = {}, 0
    for formal in functions[0].function.inputs:
        if formal.type.HasField("stateType"):
            _, heads, slots, width = (size.constant.size for size in _tensor(formal).tensorType.dimensions)
            boxes[formal.name] = [0, rows, 0, 0], [1, rows + heads, slots, width]
            rows += heads
    if boxes:
        shape = np.max([end for _, end in boxes.values()], axis=0).tolist()
        for stitched in functions:
            _Rewriter(stitched, name, shape, boxes, numbers).run()


def _tensor(state: Any) -> Any:
    return state.type.stateType.wrappedType


def _operand(op: Any, parameter: str) -> Any:
    return op.inputs[parameter].arguments[0]


class _Rewriter:
    """Each cache comes as `lower/states.py` leaves it: read, update some slots, write, read."""

    def __init__(
        self,
        stitched: Stitched,
        name: str,
        shape: list[int],
        boxes: dict[str, tuple[list[int], list[int]]],
        numbers: Iterator[int],
    ) -> None:
        self._function, self._block = stitched.function, stitched.block
        self._name, self._boxes, self._numbers = name, boxes, numbers
        self._type = helper.create_valuetype_tensor(shape, MIL_pb2.FLOAT16)

    def run(self) -> None:
        ops = [copy.deepcopy(op) for op in self._block.operations]
        del self._block.operations[:]
        # The read before an update waits for it, since another cache may be written in between.
        waiting: dict[str, Any] = {}
        written = set()
        for op in ops:
            cache = _operand(op, "input").name if op.type in ("read_state", "write_state") else None
            if op.type == "slice_update" and (read := waiting.pop(_operand(op, "x").name, None)):
                written.add(self._update(read, op))
            elif cache is None:
                self._block.operations.append(op)
            elif op.type == "read_state" and cache in written:
                self._read(cache, op.outputs[0])
            elif op.type == "read_state":
                waiting[op.outputs[0].name] = op
        assert not waiting and written == self._boxes.keys()
        self._function.inputs.add(name=self._name).type.stateType.wrappedType.CopyFrom(self._type)
        prune(self._function)

    def _update(self, read: Any, update: Any) -> str:
        cache = _operand(read, "input").name
        begin, (*end, _, width) = self._boxes[cache]
        corner = helper.create_valuetype_tensor([4], MIL_pb2.INT32)
        for bound, offset in (("begin", begin), ("end", [*end, 0, width])):
            operand = _operand(update, bound)
            operand.name = self._add("add", corner, x=operand.name, y=self._constant(offset))
            del update.inputs[f"{bound}_mask"]
        _operand(update, "x").name = self._add("read_state", self._type, input=self._name)
        update.outputs[0].type.CopyFrom(self._type)
        self._block.operations.append(update)
        self._add("write_state", None, input=self._name, data=update.outputs[0].name)
        return cache

    def _read(self, cache: str, result: Any) -> None:
        begin, end = map(self._constant, self._boxes[cache])
        whole = self._add("read_state", self._type, input=self._name)
        self._add("slice_by_index", result.type, result.name, x=whole, begin=begin, end=end)

    def _constant(self, values: list[int]) -> str:
        value = helper.create_tensor_value(np.array(values, np.int32))
        name = self._add("const", value.type)
        self._block.operations[-1].attributes["val"].CopyFrom(value)
        return name

    def _add(self, kind: str, result: Any, name: str = "", **operands: str) -> str:
        name = name or names.name("", kind, next(self._numbers))
        op = self._block.operations.add(type=kind)
        op.attributes["name"].CopyFrom(helper.create_scalar_value(name))
        for parameter, operand in operands.items():
            op.inputs[parameter].arguments.add(name=operand)
        if result:
            op.outputs.add(name=name, type=result)
        return name
