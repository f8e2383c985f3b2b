"""Reads a saved Core AI program without its weights. It knows nothing of how the program was made."""

import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from convert_cli.coreai import internals, values
from convert_cli.coreai.bytecode import Bytecode, Content
from convert_cli.coreai.values import Op, Value

FUNCTION = "main"
# How the names of the weights' blobs begin.
WEIGHT = "weight_"
DECODERS = ("coreai.blockwise_shift_scale", "coreai.lut_to_dense")


class Program:
    """A value is named by its op's position in the function, and its own position among the op's results.

    Use it inside `internals.context()`, and keep it as long as any of its ops: they do not keep their module alive.
    """

    def __init__(self, module: Any, file: Bytecode | None = None) -> None:
        self.module, self.file = module, file
        self.graphs = {graph.symbol_name: graph for graph in module.body.operations}
        self.function = self.graphs[FUNCTION]
        *self.ops, self.output = (op.operation for op in self.function.entry_block.operations)

    @staticmethod
    @contextmanager
    def open(file: Bytecode) -> Iterator["Program"]:
        emptied = {name: Content(8, [bytes(8)]) for name in file.blobs if name.startswith(WEIGHT)}
        with internals.context(), tempfile.NamedTemporaryFile(suffix=".mlirb") as skeleton:
            skeleton.writelines(file.rewritten(emptied))
            skeleton.flush()
            yield Program(internals.load(Path(skeleton.name)), file)

    @cached_property
    def names(self) -> dict[Value, str]:
        return {value: f"{at}.{number}" for at, op in enumerate(self.ops) for number, value in enumerate(op.results)}

    @cached_property
    def values(self) -> dict[str, Value]:
        return {name: value for value, name in self.names.items()}

    @property
    def arguments(self) -> dict[str, Value]:
        names = (attributes[internals.NAME].value for attributes in self.function.arg_attrs)
        return dict(zip(names, self.function.arguments, strict=True))

    @property
    def results(self) -> dict[str, Value]:
        return dict(self.function.outputs_spec)

    def set_results(self, results: Mapping[str, Value]) -> None:
        self.output.erase()
        self.function.res_attrs = [internals.ir.DictAttr.get({}) for _ in results]
        self.function.outputs_spec = list(results.items())

    def keep_arguments(self, positions: Sequence[int]) -> None:
        """Removes the function's other arguments, which must be unused."""
        function, block = self.function, self.function.entry_block
        function.arg_attrs = [function.arg_attrs[position] for position in positions]
        for position in reversed(range(len(block.arguments))):
            if position not in positions:
                block.erase_argument(position)
        kind = internals.ir.FunctionType.get([argument.type for argument in block.arguments], function.type.results)
        function.function_type = internals.ir.TypeAttr.get(kind)

    def stored(self, value: Value) -> np.ndarray:
        """The bytes of a weight's blob, mapped from the file."""
        assert self.file
        blob = self.file.blobs[str(blob_name(value))]
        return np.memmap(self.file.path, np.uint8, "r", blob.offset, (blob.size,))


def producer(value: Value) -> Op:
    """None for an argument."""
    return getattr(value.owner, "operation", None)


def blob_name(value: Value) -> str | None:
    """The name of the blob that holds the value, if it is a stored weight or a part of one."""
    if (op := producer(value)) is None or op.name != "coreai.constant":
        return None
    if not internals.ir.DenseResourceElementsAttr.isinstance(content := op.attributes["value"]):
        return None
    found = re.match(rf"dense_resource<({WEIGHT}\w+)>", str(content))
    return found[1] if found else None


def callee(op: Op) -> str | None:
    return re.findall(r"@(\w+)", str(op.attributes["callee"]))[0] if op.name == "coreai.invoke" else None


def composite_name(graph: Op) -> str:
    return str(graph.attributes["composite_decl"]).split('"')[1]


def stored_bytes(value: Value) -> int:
    return -(-math.prod(value.type.shape) * int(re.findall(r"\d+", values.element(value))[0]) // 8)
