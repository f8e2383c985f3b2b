"""Moves a package's caches into two states, as in Apple's recipe.

With more states, the CPU is reported to compute wrong results and the Neural Engine to fail. Layers share a template
in which each cache is a state of its own, so this comes after the stitching, when a package's caches are known.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from coremltools.proto import MIL_pb2

from convert_cli.assemble import packing
from convert_cli.assemble.packing import Pool, Shape
from convert_cli.assemble.pruning import prune
from convert_cli.assemble.stitch import Stitched
from convert_cli.coremltools_internals import helper
from convert_cli.interface import CacheLayout
from convert_cli.package import names

# An upper bound on the bytes that pooling adds to a function for each cache.
BYTES_PER_CACHE = 1800

_POSITION_AXIS = 2
_FLOATS, _TAKES_ZERO = (MIL_pb2.FLOAT16, MIL_pb2.FLOAT32), ("add", "conv", "linear", "matmul", "mul")


def pool(packages: Sequence[Sequence[Stitched]], cache: CacheLayout, numbers: Iterator[int]) -> None:
    """Rewrites the functions of each package, which share its states. `numbers` keeps the new values' names unique."""
    # The states of a folder's packages get different names, because the simulator joins the packages by name.
    counts: Counter[str] = Counter()
    for functions in packages:
        formals = (formal for formal in functions[0].function.inputs if formal.type.HasField("stateType"))
        shapes = {formal.name: _shape(formal.type.stateType.wrappedType) for formal in formals}
        pools = {}
        for stem, one in packing.two_states(shapes, cache.positions):
            counts[stem] += 1
            pools[stem if counts[stem] == 1 else f"{stem}_{counts[stem]}"] = one
        for stitched in functions if pools else ():
            _Rewriter(stitched, shapes, pools, numbers).run()


def _shape(kind: Any) -> Shape:
    return tuple(size.constant.size for size in kind.tensorType.dimensions)


def _operand(op: Any, parameter: str) -> str:
    return op.inputs[parameter].arguments[0].name if parameter in op.inputs else ""


class _Rewriter:
    """Turns each use of a cache into a slice of its pool, with every operand that `ct.convert` gives such a slice."""

    def __init__(
        self, stitched: Stitched, shapes: Mapping[str, Shape], pools: Mapping[str, Pool], numbers: Iterator[int]
    ) -> None:
        self._function, self._block = stitched.function, stitched.block
        self._shapes, self._pools, self._numbers = shapes, pools, numbers
        self._homes = {cache: name for name, one in pools.items() for cache in one.corners}
        self._ops = [copy.deepcopy(op) for op in self._block.operations]
        self._constants, self._concats = (
            {op.outputs[0].name: op for op in self._ops if op.type == kind} for kind in ("const", "concat")
        )
        results = (value for op in self._ops if op.type != "const" for value in op.outputs)
        self._floats = {value.name: value.type for value in results if value.type.tensorType.dataType in _FLOATS}
        self._made: dict[Any, str] = {}

    def run(self) -> None:
        del self._block.operations[:]
        # For each value that holds a whole cache, the name of that cache.
        read: dict[str, str] = {}
        updated: set[str] = set()
        unread = self._unread_writes()
        zero = ""
        for op in self._ops:
            if zero and op.type in _TAKES_ZERO and (kind := self._floats.get(_operand(op, "x"))):
                zero = self._as_type(zero, kind.tensorType.dataType)
                self._bind(op, x=self._append(self._op("add", kind, x=_operand(op, "x"), y=zero)))
                zero = ""
            if op.type == "read_state":
                # As in Apple's recipe, one slice takes the cache and the next takes its positions. That lets MIL infer
                # the other sizes.
                cache = read[op.outputs[0].name] = _operand(op, "input")
                self._slice(cache, self._op("slice_by_index", op.outputs[0].type, op.outputs[0].name))
            elif op.type == "slice_update" and _operand(op, "x") in read:
                updated.add(self._slice(read[_operand(op, "x")], op))
            elif op.type == "write_state":
                cache, data = _operand(op, "input"), _operand(op, "data")
                if data not in updated:
                    data = self._slice(cache, self._op("slice_update", self._type(cache), update=data))
                self._bind(op, input=self._homes[cache], data=data)
                self._block.operations.append(op)
                zero = self._read_back(cache) if any(op is other for other in unread) else zero
            else:
                self._block.operations.append(op)
        # Both the old states and the new ones may be called keyCache.
        inputs = [copy.deepcopy(formal) for formal in self._function.inputs if formal.name not in self._shapes]
        del self._function.inputs[:]
        self._function.inputs.extend(inputs)
        for name, one in self._pools.items():
            self._function.inputs.add(name=name).type.stateType.wrappedType.CopyFrom(
                self._type(next(iter(one.corners)))
            )
        prune(self._function)

    def _unread_writes(self) -> list[Any]:
        """The writes after which nothing reads their pool, as in a hybrid, whose recurrent states are only stored."""
        uses = (op for op in self._ops if op.type in ("read_state", "write_state"))
        last = {self._homes[_operand(op, "input")]: op for op in uses}
        return [op for op in last.values() if op.type == "write_state"]

    def _read_back(self, cache: str) -> str:
        """Zero times an element of the cache, for the next op to add to its operand.

        Apple's test of a write that nothing reads is expected to fail (coremltools, test_torch_stateful_model.py).
        """
        one = helper.create_valuetype_tensor([1] * 4, MIL_pb2.FLOAT16)
        scalar = helper.create_valuetype_tensor([], MIL_pb2.FLOAT16)
        whole = self._append(self._op("read_state", self._type(cache), input=self._homes[cache]))
        corner = self._constant(np.array(self._pools[self._homes[cache]].corners[cache], np.int32))
        cell = self._op("slice_by_size", one, x=whole, begin=corner, size=self._constant(np.ones(4, np.int32)))
        number = self._append(self._op("squeeze", scalar, x=self._append(cell)))
        return self._append(self._op("mul", scalar, x=number, y=self._constant(np.float16(0))))

    def _as_type(self, scalar: str, dtype: int) -> str:
        if dtype == MIL_pb2.FLOAT16:
            return scalar
        kind = helper.create_valuetype_tensor([], dtype)
        return self._append(self._op("cast", kind, x=scalar, dtype=self._constant(np.str_("fp32"))))

    def _slice(self, cache: str, op: Any) -> str:
        """Appends `op`, a slice of the cache, as a slice of its pool. Without bounds it takes the whole cache."""
        corner = np.array(self._pools[self._homes[cache]].corners[cache], np.int32)
        size = np.array(self._shapes[cache], np.int32)
        # An update brings its own bounds on the position axis, and has zeros on the other axes.
        size[_POSITION_AXIS] *= "end" not in op.inputs
        begin, end = self._moved(_operand(op, "begin"), corner), self._moved(_operand(op, "end"), corner + size)
        masks = dict.fromkeys(("begin_mask", "end_mask", "squeeze_mask"), self._constant(np.zeros(4, bool)))
        self._bind(op, begin=begin, end=end, stride=self._constant(np.ones(4, np.int32)), **masks)
        if op.type == "slice_update":
            op.outputs[0].type.CopyFrom(self._type(cache))
        self._bind(op, x=self._append(self._op("read_state", self._type(cache), input=self._homes[cache])))
        return self._append(op)

    def _moved(self, bound: str, offset: np.ndarray) -> str:
        """Adds `offset` to a bound, which is a constant or `[0, 0, position, 0]` with a computed position."""
        if not bound or bound in self._constants:
            given = self._constants[bound].attributes["val"].immediateValue.tensor.ints.values if bound else 0
            return self._constant(offset + np.array(given, np.int32))
        if offset.any() and (key := (bound, *offset)) not in self._made:
            kind = helper.create_valuetype_tensor([4], MIL_pb2.INT32)
            if joined := self._concats.get(bound):
                op = self._op("concat", kind, **{name: _operand(joined, name) for name in ("axis", "interleave")})
                for axis, part in enumerate(joined.inputs["values"].arguments):
                    op.inputs["values"].arguments.add(
                        name=part.name if axis == _POSITION_AXIS else self._constant(offset[axis])
                    )
            else:
                op = self._op("add", kind, x=bound, y=self._constant(offset))
            self._made[key] = self._append(op)
        return self._made.get((bound, *offset), bound)

    def _constant(self, array: np.ndarray | np.generic) -> str:
        if (key := (array.dtype, array.tobytes())) not in self._made:
            value = helper.create_tensor_value(array) if array.ndim else helper.create_scalar_value(array)
            op = self._op("const", value.type)
            op.attributes["val"].CopyFrom(value)
            self._made[key] = self._append(op)
        return self._made[key]

    def _type(self, cache: str) -> Any:
        return helper.create_valuetype_tensor(self._pools[self._homes[cache]].shape, MIL_pb2.FLOAT16)

    def _op(self, kind: str, result: Any, name: str = "", **operands: str) -> Any:
        name = name or names.name("", kind, next(self._numbers))
        op = MIL_pb2.Operation(type=kind)
        op.attributes["name"].CopyFrom(helper.create_scalar_value(name))
        op.outputs.add(name=name, type=result)
        self._bind(op, **operands)
        return op

    def _bind(self, op: Any, **operands: str) -> None:
        for parameter, operand in operands.items():
            del op.inputs[parameter].arguments[:]
            op.inputs[parameter].arguments.add(name=operand)

    def _append(self, op: Any) -> str:
        self._block.operations.append(op)
        return op.outputs[0].name
