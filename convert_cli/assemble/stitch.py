"""Joins the lowered sections into one function for each package, leaving the weights to be written later."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from coremltools.proto import MIL_pb2
from torch.fx import Node

from convert_cli.assemble.pruning import prune
from convert_cli.coremltools_internals import helper
from convert_cli.export import constants, held_caches
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import Section, model_path, state_name
from convert_cli.lower.pipeline import input_edges
from convert_cli.lower.template import Template
from convert_cli.package import names

_INPUT_TYPES = {"int32": MIL_pb2.INT32, "fp16": MIL_pb2.FLOAT16}
_STORED = {MIL_pb2.FLOAT16: torch.float16, MIL_pb2.FLOAT32: torch.float32, MIL_pb2.INT32: torch.int32}


@dataclass(frozen=True)
class PlannedWeight:
    # The weight's path in the model. It is empty for a constant that is not one of the model's weights.
    path: str
    tensor: torch.Tensor
    stored_as: torch.dtype

    @cached_property
    def key(self) -> Any:
        """Equal weights have equal keys, even if they come from different exports of the model."""
        return self.stored_as, _content(self.tensor)


def _content(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        source = getattr(value, "recipe", None)
        held = (
            hashlib.sha256(value.detach().contiguous().view(-1).view(torch.uint8).numpy().data).digest()
            if source is None
            else _content(source)
        )
        return tuple(value.shape), value.dtype, held
    if hasattr(value, "__dataclass_fields__"):
        return _content(vars(value))
    if isinstance(value, dict):
        return _content(list(value.items()))
    return tuple(map(_content, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Lowered:
    """One function: its plan, and a template for each section."""

    plan: Plan
    templates: Sequence[Template]

    @cached_property
    def weights(self) -> list[dict[str, PlannedWeight]]:
        """Each section's weights, by their names in its template."""
        return [dict(self._weights(number)) for number in range(len(self.templates))]

    @cached_property
    def outputs(self) -> dict[Node, str]:
        """The values that the app gets, with their names."""
        return dict(held_caches.find(self.plan.output.graph).values()) | {self.plan.output: self.plan.interface.output}

    @cached_property
    def hands_over(self) -> bool:
        """Whether the CPU's packages can give the body all that it needs of the weightless first section."""
        sections = self.plan.sections
        read = {node for section in sections if section.place == "body" for node in section.inputs}
        edges = zip(sections[0].outputs, self.templates[0].outputs, strict=True)
        return sections[1].place == "before" and all(edge.can_be_output for node, edge in edges if node in read)

    def _weights(self, number: int) -> Iterator[tuple[str, PlannedWeight]]:
        section, template = self.plan.sections[number], self.templates[number]
        for result in (result for op in template.block.operations for result in op.outputs):
            if result.name in template.weight_placeholders:
                node = section.weights[template.weight_placeholders[result.name]]
                path, tensor = model_path(node.target), constants.value(node)
            elif result.name in template.arrays:
                path, tensor = "", torch.from_numpy(template.arrays[result.name].copy())
            else:
                continue
            yield result.name, PlannedWeight(path, tensor, _STORED[result.type.tensorType.dataType])


@dataclass
class Stitched:
    """A `MIL_pb2.Function`. Its `const` ops that are named in `weights` have no value yet."""

    function: Any
    weights: dict[str, PlannedWeight] = field(default_factory=dict)
    # The node behind each of the function's inputs, states aside.
    inputs: dict[str, Node] = field(default_factory=dict)

    @property
    def block(self) -> Any:
        return self.function.block_specializations[self.function.opset]


class Stitcher:
    def __init__(self, lowered: Lowered, numbers: Iterator[int] | None = None) -> None:
        """`numbers` makes each value's name unique. The functions of a package share it."""
        self._lowered, self._plan = lowered, lowered.plan
        self._numbers = numbers or itertools.count()
        self._bound: dict[Node, str] = {node: name for name, node in self._plan.inputs.items()}
        self._types = {
            name: helper.create_valuetype_tensor([size or "flexible" for size in edge.shape], _INPUT_TYPES[edge.dtype])
            for name, edge in input_edges(self._plan).items()
        }
        # Each layer's path, and the name of its result where it has one.
        self.layers: list[tuple[str, str | None]] = []

    def stitch(self, part: range) -> Stitched:
        """Joins the sections of one package. Call it for each package in order.

        Each package gets its own copy of the earlier caches that it reads. It gets one of the weightless first section
        too, unless packages for the CPU come first and hand over its results.
        """
        sections = self._plan.sections
        result = Stitched(MIL_pb2.Function(opset=self._lowered.templates[0].function.opset))
        first = [] if self._lowered.hands_over and sections[part.start].place == "body" else [0]
        caches_read = self._shared_caches(part.start, sections[part.start : part.stop])
        repeated = [*first, *caches_read]
        made = {node for number in (*repeated, *part) for node in sections[number].outputs}
        carried = [node for number in (*caches_read, *part) for node in sections[number].inputs if node not in made]
        for node in dict.fromkeys([*self._plan.inputs.values(), *carried]):
            result.inputs[self._bound[node]] = node
            result.function.inputs.add(name=self._bound[node], type=self._types[self._bound[node]])
        emitted: dict[Any, str] = {}
        for number in (*repeated, *part):
            self._add(result, number, emitted)
        later = sections[part.stop :]
        caches = [sections[number] for number in self._shared_caches(part.stop, later)]
        wanted = {*self._lowered.outputs, *(node for section in (*later, *caches) for node in section.inputs)}
        wanted -= {node for section in caches for node in section.outputs}
        gives_first = self._lowered.hands_over and first and later and later[0].place == "body"
        outputs = (
            node for at in ([0, *part] if gives_first else part) for node in sections[at].outputs if node in wanted
        )
        result.block.outputs.extend(dict.fromkeys(self._bound[node] for node in outputs))
        if len(part) + 1 < len(sections):
            prune(result.function)
        return result

    def _shared_caches(self, stop: int, readers: Sequence[Section]) -> list[int]:
        """The numbers of the sections before `stop` that hold a cache for one of the readers."""
        read = {node for section in readers for node in section.inputs}
        earlier = enumerate(self._plan.sections[:stop])
        return [number for number, section in earlier if section.is_shared_cache and read & set(section.outputs)]

    def _add(self, result: Stitched, number: int, emitted: dict[Any, str]) -> None:
        section, template = self._plan.sections[number], self._lowered.templates[number]
        weights, formals, block = self._lowered.weights[number], template.function.inputs, result.block
        local = {formal.name: self._bound[node] for formal, node in zip(formals, section.inputs, strict=False)}
        for formal, handle in zip(formals[len(section.inputs) :], section.states, strict=True):
            local[formal.name] = str(state_name(handle))
            result.function.inputs.add(name=local[formal.name], type=formal.type)
        results = dict(zip(section.outputs, template.block.outputs, strict=True))
        public = {name: self._lowered.outputs[node] for node, name in results.items() if node in self._lowered.outputs}
        for op in template.block.operations:
            name = op.outputs[0].name if op.outputs else ""
            if op.type == "const" or name in weights:
                local[name] = self._constant(result, op, weights.get(name), emitted)
                continue
            module = section.nodes[template.origins[name]].meta.get("module") if name in template.origins else None
            copy = block.operations.add()
            copy.CopyFrom(op)
            self._rename(copy, local, model_path(module or section.layer or ""), public)
            self._types.update((output.name, output.type) for output in copy.outputs)
        self._bound |= {node: local[name] for node, name in results.items()}
        if section.layer:
            self.layers.append((model_path(section.layer), self._bound[section.hidden] if section.hidden else None))

    def _rename(self, op: Any, local: dict[str, str], module: str, public: Mapping[str, str]) -> None:
        for argument in op.inputs.values():
            for binding in argument.arguments:
                if binding.name:
                    binding.name = local[binding.name]
        for block in op.blocks:
            for formal in block.inputs:
                local[formal.name] = formal.name = names.name(module, "argument", next(self._numbers))
            for inner in block.operations:
                self._rename(inner, local, module, {})
            block.outputs[:] = [local[name] for name in block.outputs]
        for output in op.outputs:
            fresh = public.get(output.name) or names.name(module, op.type, next(self._numbers))
            local[output.name] = output.name = fresh
        label = op.outputs[0].name if op.outputs else names.name(module, op.type, next(self._numbers))
        op.attributes["name"].immediateValue.tensor.strings.values[:] = [label]

    def _constant(self, result: Stitched, op: Any, weight: PlannedWeight | None, emitted: dict[Any, str]) -> str:
        """A constant is emitted once, however many ops and sections use it."""
        key = (
            (weight.key, op.outputs[0].type.SerializeToString()) if weight else op.attributes["val"].SerializeToString()
        )
        if key not in emitted:
            copy = result.block.operations.add(type="const", outputs=op.outputs)
            copy.attributes["name"].CopyFrom(op.attributes["name"])
            self._rename(copy, {}, weight.path if weight else "", {})
            emitted[key] = copy.outputs[0].name
            if weight:
                result.weights[emitted[key]] = weight
            else:
                copy.attributes["val"].CopyFrom(op.attributes["val"])
        return emitted[key]
