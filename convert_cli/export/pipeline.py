"""Exports a step as one graph, and cuts that graph into the sections that a back end lowers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

import coreml_patches
from convert_cli.errors import ConversionError, Error
from convert_cli.export import (
    attention,
    complex_pairs,
    constants,
    empties,
    expert_products,
    masks,
    neural_engine,
    scans,
    sections,
    tables,
    tracing,
)
from convert_cli.export.sections import Section
from convert_cli.export.step import Step, place_of
from convert_cli.interface import Input, Interface

# These are the implementations in transformers that are made of plain ops.
IMPLEMENTATIONS = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}


@dataclass(frozen=True)
class Plan:
    """A step that is ready to lower."""

    interface: Interface
    # The node of each of the function's inputs, and what the interface declares of it.
    inputs: dict[str, Node]
    declared: Mapping[str, Input]
    output: Node
    sections: tuple[Section, ...]
    # The fraction of its true values that the residual stream carries.
    stream_scale: float


@torch.no_grad()
def export(step: Step, input_names: Iterable[str]) -> Graph:
    """A step's whole graph, whose placeholders are the function's inputs."""
    with _explained(step.is_cached), scans.replaced(step.model):
        traced = tracing.trace(step)
        step.check_trace(_user_inputs(traced.program))
        program = coreml_patches.prepare(traced.program)
    empties.remove(program.graph)
    complex_pairs.rewrite(program.graph)
    attention.rewrite(program.graph, step.fuses_attention)
    graph = tracing.unroll(program, traced)
    inputs = graph.find_nodes(op="placeholder")
    step.define_sizes(graph, inputs)
    for node, name in zip(inputs, input_names, strict=False):
        node.target = name
    constants.fold(graph)
    masks.drop_true_terms(graph)
    expert_products.rewrite(graph)
    step.finish(graph, inputs)
    return graph


def plan(
    graph: Graph,
    interface: Interface,
    function: str | None = None,
    most_weights: int | None = None,
    stream_scale: float = 1.0,
    most_rows: int | None = None,
) -> Plan:
    """Cuts the graph, changing it in place. `most_weights` limits a section, and `most_rows` a projection."""
    tables.split(graph, min(tables.MOST_ELEMENTS, most_weights or tables.MOST_ELEMENTS), most_rows)
    if interface.for_neural_engine:
        neural_engine.rewrite(graph)
    cut = sections.cut(graph, most_weights, interface.for_neural_engine)
    inputs = {node.target: node for node in graph.find_nodes(op="placeholder")}
    declared = interface.functions[function or interface.default_function]
    return Plan(interface, inputs, declared, graph.output_node().all_input_nodes[0], cut, stream_scale)


def _user_inputs(program: torch.export.ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]


@contextmanager
def _explained(stateful: bool) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")
        retry = "A fixed-length package (--length N) may convert. " if stateful else ""
        raise ConversionError(
            f"torch.export cannot trace {place_of(error)}. {type(error).__name__}: {reason}",
            f"{retry}--verbose shows where it stopped.",
        ) from error
