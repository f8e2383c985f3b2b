"""A package's MIL program as plain objects, with each use linked to the value that it names."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convert_cli.errors import InputError
from convert_cli.package.blob_reader import Blob, WeightFile, unpack
from convert_cli.package.value_types import ELEMENTS, ValueType

# The iOS version that each opset came with.
OPSETS = {"CoreML5": 15, "CoreML6": 16, "CoreML7": 17, "CoreML8": 18, "CoreML9": 26}


@dataclass(eq=False, slots=True)
class Value:
    """An input, a constant (which has `data`) or a result (which has a `producer`)."""

    name: str
    type: ValueType
    data: np.ndarray | Blob | None = field(default=None, repr=False)
    producer: "Op | None" = field(default=None, repr=False)

    @property
    def is_constant(self) -> bool:
        """Whether it comes straight from a `const` or `constexpr_` op."""
        return self.data is not None or (self.producer is not None and self.producer.is_constexpr)


@dataclass(eq=False, slots=True)
class Op:
    type: str
    inputs: dict[str, tuple[Value, ...]]
    outputs: tuple[Value, ...]
    blocks: tuple["Block", ...] = ()

    @property
    def is_constexpr(self) -> bool:
        return self.type.startswith("constexpr_")

    def uses(self) -> list[Value]:
        """The values that it reads, with those that its blocks take from outside."""
        used = [value for values in self.inputs.values() for value in values]
        for block in self.blocks:
            local = set(block.values())
            inner = [*(value for op in block.ops for value in op.uses()), *block.outputs]
            used += [value for value in inner if value not in local]
        return used

    def __str__(self) -> str:
        named = self.outputs or self.uses()
        return f"{self.type} `{named[0].name}`" if named else self.type


@dataclass(frozen=True, eq=False)
class Block:
    """`const` ops are not among `ops`: their values are in `constants`."""

    inputs: tuple[Value, ...]
    constants: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    def values(self) -> list[Value]:
        """The values that the block defines, without those of nested blocks."""
        return [*self.inputs, *self.constants, *(value for op in self.ops for value in op.outputs)]

    def walk(self) -> Iterator[Op]:
        """Every op, with those of nested blocks."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    opset: int
    body: Block

    @property
    def main_output(self) -> Value | None:
        """The widest output that has a row for each token. Packages from other tools may have further outputs.

        A package that answers with one vector, `[1, width]`, has that alone.
        """
        if [len(value.type.shape) for value in self.body.outputs] == [2]:
            return self.body.outputs[0]
        by_token = (value for value in self.body.outputs if len(value.type.shape) == 3)
        return max(by_token, key=lambda value: value.type.shape[-1] or math.inf, default=None)


def decode_functions(program: Any, open_weights: Callable[[str], WeightFile]) -> dict[str, Function]:
    decoder = _Decoder(open_weights)
    return {name: decoder.function(name, program.functions[name]) for name in sorted(program.functions)}


class _Decoder:
    """Layers repeat their types and constants, so each is decoded once, keyed by its bytes."""

    def __init__(self, open_weights: Callable[[str], WeightFile]) -> None:
        self._open_weights = open_weights
        self._types: dict[bytes, ValueType] = {}
        self._constants: dict[bytes, tuple[ValueType, np.ndarray | Blob]] = {}

    def function(self, name: str, message: Any) -> Function:
        if message.opset not in OPSETS:
            raise InputError(f"the function {name} is for the unknown opset {message.opset!r}")
        if message.opset not in message.block_specializations:
            raise InputError(f"the function {name} has no body for its opset {message.opset}")
        body = self._block(message.block_specializations[message.opset], message.inputs, {})
        return Function(name, OPSETS[message.opset], body)

    def _block(self, message: Any, input_messages: Any, scope: MutableMapping[str, Value]) -> Block:
        inputs = tuple(Value(named.name, self._type(named.type)) for named in input_messages)
        scope.update((value.name, value) for value in inputs)
        constants, ops = [], []
        for operation in message.operations:
            if operation.type == "const":
                constant = self._const(operation)
                constants.append(constant)
                scope[constant.name] = constant
            else:
                op = self._op(operation, scope)
                ops.append(op)
                for value in op.outputs:
                    scope[value.name] = value
        return Block(inputs, tuple(constants), tuple(ops), tuple(_find(name, scope) for name in message.outputs))

    def _const(self, message: Any) -> Value:
        if len(message.outputs) != 1 or "val" not in message.attributes:
            raise InputError("a const op lacks its value or its name")
        named = message.outputs[0]
        constant = self._literal(named.name, message.attributes["val"])
        declared = self._type(named.type)
        if declared is not constant.type and declared != constant.type:
            raise InputError(f"the constant {named.name} is declared as {declared} and holds {constant.type}")
        return constant

    def _op(self, message: Any, scope: MutableMapping[str, Value]) -> Op:
        inputs = {}
        arguments = message.inputs
        for parameter in sorted(arguments):
            inputs[parameter] = tuple(
                [
                    _find(binding.name, scope) if binding.name else self._literal("", binding.value)
                    for binding in arguments[parameter].arguments
                ]
            )
        blocks = tuple(self._block(block, block.inputs, ChainMap({}, scope)) for block in message.blocks)
        op = Op(message.type, inputs, (), blocks)
        op.outputs = tuple([Value(named.name, self._type(named.type), None, op) for named in message.outputs])
        if op.is_constexpr:
            # Before iOS 18 these ops keep their operands among their attributes.
            for parameter in sorted(set(message.attributes) - {"name"}):
                inputs[parameter] = (self._literal("", message.attributes[parameter]),)
        return op

    def _type(self, message: Any) -> ValueType:
        key = message.SerializeToString()
        if key not in self._types:
            self._types[key] = ValueType.decode(message)
        return self._types[key]

    def _literal(self, name: str, message: Any) -> Value:
        key = message.SerializeToString()
        if key not in self._constants:
            declared = self._type(message.type)
            if declared.kind != "tensor" or None in declared.shape:
                raise InputError(f"a constant has the type {declared}, and only tensors of a fixed shape are read")
            if message.HasField("blobFileValue"):
                place = message.blobFileValue
                self._constants[key] = declared, self._open_weights(place.fileName).blob(place.offset, declared)
            else:
                self._constants[key] = declared, _immediate(message.immediateValue.tensor, declared)
        return Value(name, *self._constants[key])


def _find(name: str, scope: Mapping[str, Value]) -> Value:
    try:
        return scope[name]
    except KeyError:
        raise InputError(f"the program uses {name} before it defines it") from None


def _immediate(tensor: Any, declared: ValueType) -> np.ndarray:
    form = tensor.WhichOneof("value")
    stored = getattr(tensor, form).values if form else []
    if len(stored) != (declared.bytes if form == "bytes" else declared.count):
        raise InputError(f"a constant of type {declared} has the wrong length")
    if form == "bytes":
        array = unpack(np.frombuffer(bytearray(stored), np.uint8), declared.dtype, declared.count)
    else:
        array = np.array(list(stored)).astype(ELEMENTS[declared.dtype].numpy)
    return array.reshape([size or 0 for size in declared.shape])
