"""Builds a plan's function. Each distinct section is lowered once, and its ops are copied in wherever it stands."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from convert_cli.coreai import internals, values
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.lower import patterns, precision, states
from convert_cli.coreai.lower.section import Lowering
from convert_cli.coreai.program import FUNCTION
from convert_cli.coreai.values import Value, tensor_type
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import Section, model_path
from convert_cli.package.saved import Choice
from convert_cli.progress import Progress

_TOPK = torch.ops.aten.topk.default


@dataclass(frozen=True)
class LoweredFunction:
    """A program as text, whose function takes the weights after its inputs and states.

    After the states and the logits it also gives each layer's output and each router's choice. That is how they are
    found again once Apple's passes have run.
    """

    text: str
    weights: tuple[Node, ...]
    layers: tuple[str, ...]
    choices: tuple[Choice, ...]
    stream_scale: float


def build(plan: Plan, is_fp16: bool, progress: Progress) -> LoweredFunction:
    with internals.context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            builder = _Builder(plan, is_fp16)
            for number, section in enumerate(plan.sections):
                progress("Lowering to Core AI", number, len(plan.sections))
                builder.add(section)
            builder.finish()
        internals.optimise(module)
        text = module.operation.get_asm(print_generic_op_form=True)
        return LoweredFunction(
            text, tuple(builder.weights), tuple(builder.layers), tuple(builder.choices), plan.stream_scale
        )


class _Builder:
    def __init__(self, plan: Plan, is_fp16: bool) -> None:
        self._plan, self._layout, self._find = plan, states.StateLayout(plan), patterns.finder(plan)
        self._wide = precision.in_fp32(node for section in plan.sections for node in section.nodes) if is_fp16 else None
        self.weights = list(dict.fromkeys(node for section in plan.sections for node in section.weights))
        types = {name: tensor_type(given.shape, "si32") for name, given in plan.declared.items()} | self._layout.types()
        types |= {f"weight_{number}": self._stored_type(node) for number, node in enumerate(self.weights)}
        self._function = ops.GraphOp(FUNCTION, list(types.values()), [], list(types))
        self._arguments = arguments = dict(zip(types, self._function.arguments, strict=True))
        self._known: dict[Node, Value] = {node: arguments[name] for name, node in plan.inputs.items()}
        self._known |= {node: arguments[f"weight_{number}"] for number, node in enumerate(self.weights)}
        self._pools = {name: arguments[name] for name in self._layout.shapes}
        self._templates: dict[Any, Any] = {}
        self._routers: Counter[str] = Counter()
        self.layers: dict[str, Value] = {}
        self.choices: dict[Choice, Value] = {}

    def _stored_type(self, weight: Node) -> Any:
        """An fp16 program stores a matrix in fp16 even for an op that takes it in fp32."""
        fake = weight.meta["val"]
        is_wide = self._wide is None or (max(fake.shape) == fake.numel() and not self._wide.isdisjoint(weight.users))
        return tensor_type(fake.shape, "f32" if is_wide else "f16")

    def add(self, section: Section) -> None:
        pools = sorted({states.pool_of(handle) for handle in section.states})
        rankings = [node for node in section.nodes if node.target is _TOPK]
        # The result of a `topk` that holds its indices, if they are used.
        indices = {node: user for node in rankings for user in node.users if user.args[1] == 1}
        chosen = [node for node in indices.values() if node in section.nodes]
        with self._function.block:
            given = [self._known[node] for node in (*section.inputs, *section.weights)]
            given += [ops.constant([self._layout.first_rows[handle]]) for handle in section.states]
            given += [self._pools[name] for name in pools]
        matches = self._matches(section)
        key = (
            section.fingerprint,
            tuple(str(value.type) for value in given),
            tuple(map(states.pool_of, section.states)),
            tuple((node in (self._wide or ()), match and match.options) for node, match in matches.items()),
        )
        if key not in self._templates:
            self._templates[key] = self._template(section, matches, given, pools, [*section.outputs, *chosen])
        with self._function.block:
            results = iter(_copied(self._templates[key], given))
        self._known |= {node: next(results) for node in (*section.outputs, *chosen)}
        self._pools |= {name: next(results) for name in pools}
        if section.layer and section.hidden:
            self.layers[model_path(section.layer)] = self._known[section.hidden]
        for node in rankings:
            router = model_path(node.meta["module"])
            if indices.get(node) in chosen:
                self.choices[router, self._routers[router]] = self._known[indices[node]]
            self._routers[router] += 1

    def _matches(self, section: Section) -> dict[Node, patterns.Match | None]:
        """A match is dropped if the section lacks one of its operands, or if it would change a node's precision."""
        within = {*section.nodes, *(source for node in section.nodes for source in node.all_input_nodes)}
        matches, wide = {}, self._wide or set()
        for node in section.nodes:
            match = self._find(node)
            is_alike = match and all(
                (x in wide) == (node in wide) for x in node.all_input_nodes if x not in match.operands
            )
            matches[node] = match if match and is_alike and within.issuperset(match.operands) else None
        return matches

    def _template(
        self, section: Section, matches: dict[Node, Any], given: Sequence[Value], pools: list[str], wanted: list[Node]
    ) -> Any:
        template = ops.GraphOp(f"section_{len(self._templates)}", [value.type for value in given], [], private=True)
        arguments = iter(template.arguments)
        known = {node: next(arguments) for node in (*section.inputs, *section.weights, *section.states)}
        held = states.Pools(self._layout, dict(zip(pools, arguments, strict=True)))
        lowering = Lowering(known, held, self._wide)
        with template.block:
            for node in _needed(section, matches, wanted):
                lowering.lower(node, matches[node])
            template.outputs_spec = [("", value) for value in (*map(known.get, wanted), *held.values.values())]
        return template

    def finish(self) -> None:
        for template in self._templates.values():
            template.operation.erase()
        with self._function.block:
            results = {
                f"{name}_updated": states.touched(value) if value == self._arguments[name] else value
                for name, value in self._pools.items()
            }
            # Apple's engines take fp16 logits alone.
            results[self._plan.interface.output] = values.cast(self._known[self._plan.output], "f16")
            marked = (*self.layers.values(), *self.choices.values())
            self._function.outputs_spec = [*results.items(), *((f"marked_{n}", x) for n, x in enumerate(marked))]
        self._function.arg_attrs = [
            ir.DictAttr.get(
                {
                    key: ir.StringAttr.get(text)
                    for key, text in (
                        {internals.NAME: name}
                        | ({internals.MUTATION: f"{name}_updated"} if name in self._pools else {})
                    ).items()
                }
            )
            for name in self._arguments
        ]


def _needed(section: Section, matches: dict[Node, Any], wanted: list[Node]) -> list[Node]:
    """The section's nodes, without those that a composite op takes the place of."""
    needed = {*wanted, *(node for node in section.nodes if node.target in (states.EXTEND, states.STORE))}
    for node in reversed(section.nodes):
        if node in needed:
            needed.update(matches[node].operands if matches[node] else node.all_input_nodes)
    return [node for node in section.nodes if node in needed]


def _copied(template: Any, given: Sequence[Value]) -> list[Value]:
    copies = dict(zip(template.arguments, given, strict=True))
    *body, output = template.entry_block.operations
    for op in body:
        copy = op.operation.clone(ir.InsertionPoint.current).operation
        for inner in values.walk(copy):
            for position, operand in enumerate(inner.operands):
                inner.operands[position] = copies.get(operand, operand)
        copies |= zip(op.results, copy.results, strict=True)
    return [copies[value] for value in output.operands]
