"""Lowers one section to serialised MIL with a numbered placeholder for each weight."""

import copy
from dataclasses import dataclass
from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, Var, get_new_symbol, types
from torch.fx import Node

import coreml_patches
from convert_cli import coremltools_internals
from convert_cli.coremltools_internals import MILProtoExporter, ScopeInfo, ScopeSource, helper, is_symbolic
from convert_cli.errors import ConversionError
from convert_cli.export import constants
from convert_cli.export.sections import Section
from convert_cli.interface import CacheLayout
from convert_cli.lower import (
    channels_first,
    expert_blocks,  # noqa: F401
    passes,
    scans,  # noqa: F401
    states,
    weight_placeholders,
)
from convert_cli.settings import Settings
from coreml_patches.ops.dtypes import INT32, mil_name

_INT64 = torch.iinfo(torch.int64)


@dataclass(frozen=True)
class Edge:
    """The MIL type of a value that passes between sections. A flexible size is None."""

    dtype: str
    shape: tuple[int | None, ...]
    # Whether rows of that shape pass as `[1, width, 1, rows]`.
    is_channels_first: bool = False

    @property
    def can_be_output(self) -> bool:
        """Whether a model can return such a value."""
        return bool(self.shape) and self.dtype in ("fp16", "fp32", "int32")


@dataclass(frozen=True)
class ForNeuralEngine:
    """What a plan for the Neural Engine asks of a section's outputs, by their numbers."""

    # These keep their own shape, because the app or the CPU reads them.
    plain: frozenset[int]
    # These are made from integers, and yet need not be exact.
    rounded: frozenset[int]


@dataclass(frozen=True)
class Template:
    # The inputs of this `MIL_pb2.Function` are the section's inputs and then its states.
    function: Any
    outputs: tuple[Edge, ...]
    # All three go by a value's name. They give the number of the weight that it stands for, the large constant that it
    # holds, and the number of the node that it came from.
    weight_placeholders: dict[str, int]
    arrays: dict[str, np.ndarray]
    origins: dict[str, int]

    @property
    def block(self) -> Any:
        return self.function.block_specializations[self.function.opset]


class _Exporter(MILProtoExporter):
    """Keeps aside the constants that coremltools would put in the weight file."""

    def __init__(self, program: Program, specification: int) -> None:
        super().__init__(program, "", specification)
        self.arrays: dict[str, np.ndarray] = {}

    def create_file_value(self, var: Var) -> Any:
        self.arrays[var.name] = var.val
        return helper.create_scalar_value(0)


def lower(
    section: Section,
    edges: tuple[Edge, ...],
    cache: CacheLayout | None,
    settings: Settings,
    neural_engine: ForNeuralEngine | None = None,
) -> Template:
    """Lowers one section. Call it inside `coreml_patches.applied()`."""
    symbols: dict[str, Any] = {}
    formal = {node: _placeholder(node, edge, symbols) for node, edge in zip(section.inputs, edges, strict=True)}
    for handle in section.states:
        assert cache
        formal[handle] = mb.state_tensor_placeholder(states.shape(handle, cache.aligned_positions), dtype=types.fp16)
    inputs = {f"input_{number}": placeholder for number, placeholder in enumerate(formal.values())}

    with Function(inputs, opset_version=ct.target(settings.specification)) as function:
        values = dict(zip(formal, function.inputs.values(), strict=True))
        exact = [values[node] for node in section.inputs if values[node].dtype == types.fp32]
        for node in section.inputs:
            if values[node].dtype == types.fp16:
                values[node] = mb.cast(x=values[node], dtype="fp32")
        for number, node in enumerate(section.weights):
            values[node] = weight_placeholders.placeholder(number, tuple(node.meta["val"].shape))
        for number, node in enumerate(section.nodes):
            with mb.scope(ScopeInfo(source=ScopeSource.EXIR_STACK_TRACE, data=[str(number)])):
                values |= {source: _constant(source) for source in node.all_input_nodes if source not in values}
                values[node] = _lower_node(node, values)
        function.set_outputs([values[node] for node in section.outputs])
    program = _program(function)
    fp32_nodes = {number for number, node in enumerate(section.nodes) if node.meta.get("fp32")}
    passes.optimise(
        program, settings.precision == "fp16", exact, fp32_nodes, neural_engine.rounded if neural_engine else ()
    )
    outputs = tuple(map(_edge, function.outputs))
    if neural_engine:
        outputs = tuple(
            Edge(
                edge.dtype,
                edge.shape,
                number not in neural_engine.plain and channels_first.suits(edge.dtype, edge.shape),
            )
            for number, edge in enumerate(outputs)
        )
        function = channels_first.rewrite(function, _with_channels_first(edges), _with_channels_first(outputs))
        passes.finish_copy(program := _program(function))

    exporter = _Exporter(program, settings.specification)
    serialised = exporter.convert_function(function, coremltools_internals.opset(settings.specification))
    _lift_constants(serialised.block_specializations[serialised.opset])
    origins = {
        var.name: at for op in function.operations if (at := passes.origin(op)) is not None for var in op.outputs
    }
    numbers = {
        op.outputs[0].name: int(op.number.val)
        for op in function.operations
        if op.op_type == weight_placeholders.OP_TYPE
    }
    return Template(serialised, outputs, numbers, exporter.arrays, origins)


def _program(function: Function) -> Program:
    program = Program()
    program.add_function("main", function)
    return program


def _with_channels_first(edges: tuple[Edge, ...]) -> list[int]:
    return [number for number, edge in enumerate(edges) if edge.is_channels_first]


def _lift_constants(block: Any) -> None:
    """Moves the constants of loops out of them, to where the stitcher stores and shares constants."""
    if not any(op.blocks for op in block.operations):
        return
    ordered = []
    for op in block.operations:
        for inner in op.blocks:
            _lift_constants(inner)
            ordered += [copy.deepcopy(each) for each in inner.operations if each.type == "const"]
            _set_operations(inner, [copy.deepcopy(each) for each in inner.operations if each.type != "const"])
        ordered.append(copy.deepcopy(op))
    _set_operations(block, ordered)


def _set_operations(block: Any, operations: list[Any]) -> None:
    del block.operations[:]
    block.operations.extend(operations)


def _placeholder(node: Node, edge: Edge, symbols: dict[str, Any]) -> Any:
    sizes = zip(edge.shape, getattr(node.meta["val"], "shape", ()), strict=True)
    shape = [size or symbols.setdefault(str(meaning), get_new_symbol()) for size, meaning in sizes]
    return mb.placeholder(tuple(shape), dtype=types.string_to_builtin(edge.dtype), allow_rank0_input=True)


def _edge(var: Var) -> Edge:
    shape = tuple(None if is_symbolic(size) else int(size) for size in var.shape)
    return Edge(types.builtin_to_string(var.dtype), shape)


def _constant(node: Node) -> Var:
    tensor = constants.value(node).detach()
    dtype = mil_name(tensor.dtype)
    if dtype == "int32":
        exact, tensor = tensor.long(), tensor.long().clamp(INT32.min, INT32.max)
        # The ends of int64 stand for "no limit".
        if len(lost := exact[(exact != tensor) & (exact > -_INT64.max) & (exact < _INT64.max)]):
            where = next(iter(node.users)).meta.get("module") or "The model"
            raise ConversionError(f"{where} computes with {int(lost[0])}, and Core ML's integers have 32 bits.")
    wide = {"bool": torch.bool, "int32": torch.int32, "fp16": torch.float16, "fp32": torch.float32}[dtype]
    return mb.const(val=tensor.to(wide).contiguous().numpy()[()])


def _lower_node(node: Node, values: dict[Node, Any]) -> Any:
    try:
        return coreml_patches.lower_node(node, values)
    except coreml_patches.Inexpressible as error:
        raise ConversionError(f"{error}.") from error
    except Exception as error:
        where = node.meta.get("module") or "the model"
        raise ConversionError(f"{node.target} in {where} could not be lowered: {error}") from error
