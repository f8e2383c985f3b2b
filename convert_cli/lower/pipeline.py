"""Lowers a plan's sections in order, each distinct one once."""

from typing import Any

import torch
from torch.fx import Graph

import coreml_patches
from convert_cli.errors import ConversionError
from convert_cli.export import held_caches
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import Section
from convert_cli.export.tracing import LAYER_OUTPUT
from convert_cli.lower.template import Edge, ForNeuralEngine, Template, lower
from convert_cli.progress import Progress
from convert_cli.settings import Settings
from coreml_patches.rewriting import is_call

aten = torch.ops.aten

# This op only marks the end of a layer and never reaches a section. It is registered so that it counts as supported.
coreml_patches.lowers(LAYER_OUTPUT)(lambda node, x, path: x)


def check_supported(graph: Graph) -> None:
    try:
        coreml_patches.check_supported(graph)
    except coreml_patches.UnsupportedOps as error:
        raise ConversionError(str(error)) from error


def input_edges(plan: Plan) -> dict[str, Edge]:
    edges = {name: Edge(given.dtype, tuple(map(_size, given.shape))) for name, given in plan.declared.items()}
    caches = held_caches.find(plan.output.graph)
    return edges | {str(cache.target): Edge("fp16", tuple(cache.meta["val"].shape)) for cache in caches}


def _size(size: object) -> int | None:
    return size if isinstance(size, int) else None


def lower_plan(plan: Plan, settings: Settings, progress: Progress) -> list[Template]:
    """A template for each section."""
    edges = {plan.inputs[name]: edge for name, edge in input_edges(plan).items()}
    distinct: dict[Any, Template] = {}
    templates = []
    with coreml_patches.applied():
        for number, section in enumerate(plan.sections):
            progress("Lowering to MIL", number, len(plan.sections))
            given = tuple(edges[node] for node in section.inputs)
            wishes = _for_neural_engine(section, plan) if plan.interface.for_neural_engine else None
            key = (section.fingerprint, given, wishes)
            if key not in distinct:
                distinct[key] = lower(section, given, plan.interface.cache, settings, wishes)
            templates.append(distinct[key])
            edges |= zip(section.outputs, distinct[key].outputs, strict=True)
    return templates


def _for_neural_engine(section: Section, plan: Plan) -> ForNeuralEngine:
    plain = {plan.output, *(node for other in plan.sections if other.place != "body" for node in other.inputs)}
    # What is added to attention's scores may count positions, as ALiBi's biases do, and those must stay exact.
    biases = {node for node in section.outputs if any(is_call(user, aten.add, aten.baddbmm) for user in node.users)}
    rounded = set(section.outputs) - biases - plain if section.place == "before" else set()
    numbers = {node: number for number, node in enumerate(section.outputs)}
    return ForNeuralEngine(*(frozenset(numbers[node] for node in numbers.keys() & nodes) for nodes in (plain, rounded)))
