"""Lowers one section to a graph that takes the section's weights and states as arguments."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from convert_cli.coreai import internals, values
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.lower import composites, precision, states
from convert_cli.coreai.lower.lowerings import LOWERINGS
from convert_cli.coreai.lower.patterns import Match
from convert_cli.coreai.values import Value, cast, element
from convert_cli.errors import ConversionError
from convert_cli.export import constants
from convert_cli.export.sections import model_path
from convert_cli.export.tracing import LAYER_OUTPUT

aten = torch.ops.aten

FLOATS = {"f16": torch.float16, "f32": torch.float32}
# Apple's converter knows these under another name.
_ALIASES: dict[Any, Any] = {aten.reshape.default: aten.view.default}
_INT32 = torch.iinfo(torch.int32)


def check_supported(graph: Graph) -> None:
    known, missing = internals.torch_lowerings(), {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        is_ours = node.target in LOWERINGS or node.target in (*states.TARGETS, LAYER_OUTPUT)
        if not is_ours and _ALIASES.get(node.target, node.target).__name__ not in known:
            missing[str(node.target)] = _place(node)
    if missing:
        listed = ", ".join(f"{op} in {place}" for op, place in missing.items())
        raise ConversionError(f"Core AI has no form of {listed}.", "A Core ML target, such as ios26, may convert.")


def _place(node: Node) -> str:
    return model_path(node.meta.get("module", "")) or "the model"


class Lowering:
    """Lowers nodes at the current insertion point. `known` holds the values that come from outside the section."""

    def __init__(self, known: dict[Node, Any], pools: states.Pools, wide: Collection[Node] | None) -> None:
        """`wide` holds the nodes of an fp16 program that compute in fp32. It is None for an fp32 program."""
        self.known, self._pools, self._wide = known, pools, wide

    def lower(self, node: Node, match: Match | None) -> None:
        try:
            self.known[node] = self._lowered(node, match)
        except ConversionError:
            raise
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise ConversionError(
                f"{node.target} in {_place(node)} could not be lowered for Core AI: {reason}"
            ) from error

    def _lowered(self, node: Node, match: Match | None) -> Any:
        if node.target is operator.getitem:
            return self.known[node.all_input_nodes[0]][node.args[1]]
        floats = "f32" if self._wide is None or node in self._wide else "f16"
        given = {
            source: self._operand(source, node, floats)
            for source in (match.operands if match else node.all_input_nodes)
        }
        if match:
            result = getattr(composites, match.composite)(*map(given.get, match.operands), **dict(match.options))
        elif node.target in LOWERINGS or node.target in states.TARGETS:
            args, kwargs = self._arguments(node, given)
            own = LOWERINGS.get(node.target)
            result = own(*args, **kwargs) if own else self._pools.lower(node, *args)
        else:
            result = NotImplemented
        if result is NotImplemented:
            result = self._by_apple(node, given, floats)
        if node.target is states.CORNER:
            return result
        if isinstance(expected := node.meta["val"], list | tuple):
            results = [result] if isinstance(result, ir.Value) else result
            return [_settled(one, its, floats) for one, its in zip(results, expected, strict=True)]
        return _settled(result, expected, floats)

    def _operand(self, source: Node, user: Node, floats: str) -> Value:
        if source in self.known:
            value = self.known[source]
            return cast(value, floats) if element(value) in FLOATS else value
        tensor = self._softened(constants.value(source).detach(), user)
        if tensor.is_floating_point():
            tensor = tensor.to(FLOATS[floats])
        elif tensor.dtype != torch.bool:
            # The ends of int64 stand for "no limit".
            exact, tensor = tensor.long(), tensor.long().clamp(_INT32.min, _INT32.max).int()
            if len(lost := exact[(exact != tensor) & (exact.double().abs() < 2.0**62)]):
                raise ConversionError(
                    f"{_place(user)} computes with {int(lost[0])}, and Core AI's integers have 32 bits."
                )
        return ops.constant(tensor.contiguous().numpy())

    def _softened(self, operand: Any, user: Node) -> Any:
        return operand if self._wide is None else precision.softened(operand, user)

    def _arguments(self, node: Node, given: Mapping[Node, Any]) -> Any:
        return map_aggregate(
            (node.args, node.kwargs), lambda x: given[x] if isinstance(x, Node) else self._softened(x, node)
        )

    def _by_apple(self, node: Node, given: Mapping[Node, Value], floats: str) -> Any:
        """Apple's lowerings take their types from the nodes, so they get copies that have the chosen ones."""
        graph = Graph()
        copies = {source: graph.placeholder(f"operand_{number}") for number, source in enumerate(given)}
        for source, copy in copies.items():
            copy.meta["val"] = _as(source.meta["val"], floats)
        target = _ALIASES.get(node.target, node.target)
        call = graph.call_function(target, *self._arguments(node, copies))
        call.meta["val"] = map_aggregate(node.meta["val"], lambda x: _as(x, floats))
        named = {copy.name: given[source] for source, copy in copies.items()}
        return internals.torch_lowerings()[target.__name__](named, call, ir.Location.current)


def _as(fake: Any, floats: str) -> Any:
    return (
        fake.to(FLOATS[_element_of(fake, floats)])
        if isinstance(fake, torch.Tensor) and fake.is_floating_point()
        else fake
    )


def _element_of(fake: torch.Tensor, floats: str) -> str:
    """A value that the graph itself holds in fp16 is meant to be rounded."""
    if fake.is_floating_point():
        return "f16" if fake.dtype == torch.float16 else floats
    return "i1" if fake.dtype == torch.bool else "si32"


def _settled(value: Value, expected: Any, floats: str) -> Value:
    """The value in the node's type. Core AI's inference of shapes forgets fixed sizes beside flexible ones."""
    if not isinstance(expected, torch.Tensor):
        return value if value.type.rank == 1 else values.reshape(value, [1])
    value = cast(value, _element_of(expected, floats))
    wanted = [size if isinstance(size, int) else -1 for size in expected.shape]
    if value.type.rank != len(wanted):
        return values.reshape(value, wanted)
    if any(own < 0 <= size for own, size in zip(value.type.shape, wanted, strict=True)):
        return values.reshape(value, [size if size >= 0 else values.size(value, at) for at, size in enumerate(wanted)])
    return value
