"""Joins the sections' templates into one function, whose weights are still to be written."""

import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from coremltools.converters.mil.backend.mil import helper
from coremltools.proto import MIL_pb2
from torch.fx import Node

from convert_cli.export import constants
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import Section, state_name
from convert_cli.lower.pipeline import input_edges
from convert_cli.lower.template import Template, opset
from convert_cli.package import names
from convert_cli.settings import Settings

LOGITS = "logits"
_INPUT_TYPES = {"int32": MIL_pb2.INT32, "fp16": MIL_pb2.FLOAT16}


@dataclass(frozen=True)
class Weight:
    path: str
    tensor: torch.Tensor
    # The `const` op that will point at it. Its result's type says how it is stored.
    op: Any


@dataclass
class Stitched:
    function: Any
    weights: list[Weight] = field(default_factory=list)
    # Each layer's path and the name of its result, where it has one.
    layers: list[tuple[str, str | None]] = field(default_factory=list)


def stitch(function: Any, plan: Plan, templates: list[Template], settings: Settings) -> Stitched:
    """Fills `function`, an empty `MIL_pb2.Function`."""
    stitcher = _Stitcher(function, plan, settings)
    for section, template in zip(plan.sections, templates, strict=True):
        stitcher.add(section, template)
    stitcher.block.outputs.append(LOGITS)
    return stitcher.result


def _model_path(path: object) -> str:
    """A path within the step, as a path within the model."""
    return str(path).partition(".")[2]


class _Stitcher:
    def __init__(self, function: Any, plan: Plan, settings: Settings) -> None:
        function.opset = opset(settings.specification)
        self.block = function.block_specializations[function.opset]
        self.result = Stitched(function)
        self.logits = plan.logits
        self.bound: dict[Node, str] = {node: name for name, node in plan.inputs.items()}
        # A constant is emitted once, however many ops and sections use it.
        self.constants: dict[Any, str] = {}
        self.numbers = itertools.count()
        for name, edge in input_edges(plan).items():
            shape = [size or "flexible" for size in edge.shape]
            function.inputs.add(name=name, type=helper.create_valuetype_tensor(shape, _INPUT_TYPES[edge.dtype]))

    def add(self, section: Section, template: Template) -> None:
        formals = template.function.inputs
        local = {formal.name: self.bound[node] for formal, node in zip(formals, section.inputs, strict=False)}
        for formal, handle in zip(formals[len(section.inputs) :], section.states, strict=True):
            local[formal.name] = self.result.function.inputs.add(name=state_name(handle), type=formal.type).name
        results = dict(zip(section.outputs, template.block.outputs, strict=True))
        for op in template.block.operations:
            if op.type == "const" or (op.outputs and op.outputs[0].name in template.slots):
                local[op.outputs[0].name] = self._constant(op, section, template)
                continue
            origin = template.origins.get(op.outputs[0].name) if op.outputs else None
            module = section.layer if origin is None else section.nodes[origin].meta.get("module")
            copy = self.block.operations.add()
            copy.CopyFrom(op)
            self._rename(copy, local, _model_path(module or ""), results.get(self.logits))
        self.bound |= {node: local[name] for node, name in results.items()}
        if section.layer:
            self.result.layers.append(
                (_model_path(section.layer), self.bound[section.hidden] if section.hidden else None)
            )

    def _rename(self, op: Any, local: dict[str, str], module: str, logits: str | None) -> None:
        for argument in op.inputs.values():
            for binding in argument.arguments:
                if binding.name:
                    binding.name = local[binding.name]
        for block in op.blocks:
            for formal in block.inputs:
                local[formal.name] = formal.name = names.name(module, "argument", next(self.numbers))
            for inner in block.operations:
                self._rename(inner, local, module, None)
            block.outputs[:] = [local[name] for name in block.outputs]
        for output in op.outputs:
            fresh = LOGITS if output.name == logits else names.name(module, op.type, next(self.numbers))
            local[output.name] = output.name = fresh
        label = op.outputs[0].name if op.outputs else names.name(module, op.type, next(self.numbers))
        op.attributes["name"].immediateValue.tensor.strings.values[:] = [label]

    def _constant(self, op: Any, section: Section, template: Template) -> str:
        name, kind = op.outputs[0].name, op.outputs[0].type.SerializeToString()
        path, tensor = "", None
        if name in template.slots:
            node = section.weights[template.slots[name]]
            path, tensor = _model_path(node.target), constants.value(node)
            content: Any = node
        elif name in template.arrays:
            tensor = torch.from_numpy(template.arrays[name].copy())
            content = hashlib.sha256(template.arrays[name].tobytes()).digest()
        else:
            content = op.attributes["val"].SerializeToString()
        if (kind, content) not in self.constants:
            copy = self.block.operations.add(type="const", outputs=op.outputs)
            copy.attributes["name"].CopyFrom(op.attributes["name"])
            self._rename(copy, {}, path, None)
            if tensor is None:
                copy.attributes["val"].CopyFrom(op.attributes["val"])
            else:
                self.result.weights.append(Weight(path, tensor, copy))
            self.constants[kind, content] = copy.outputs[0].name
        return self.constants[kind, content]
