"""Divides a graph's work between the CPU and the Neural Engine, which takes only arithmetic on floats.

An interface asks for this with `for_neural_engine`. What depends on the inputs alone, such as a mask or a lookup, is
left to the CPU ahead of the first layer. Where a later op chooses by such a value, it multiplies by it instead.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from convert_cli.export import constants, held_caches
from convert_cli.export.expert_products import ROUTED
from convert_cli.interface import LONGEST_AXIS
from convert_cli.source.deferred import Deferred
from coreml_patches.rewriting import argument, become, insert, is_call

aten = torch.ops.aten

_PRODUCTS = (ROUTED, aten.addmm, aten.baddbmm, aten.bmm, aten.convolution, aten.linear, aten.matmul, aten.mm)
_ARITHMETIC = (aten.add, aten.div, aten.mul, aten.sub)


def rewrite(graph: Graph) -> None:
    held_caches.hand_to_caller(graph)
    late = _after_products(graph)
    for node in late:
        if is_call(node, aten.where.self) and node.args[0] not in late and _is_float(node):
            _blend(node, late)
        elif is_call(node, aten.index_select) and argument(node, "index") not in late and _is_float(node):
            _multiply_by_one_hot(node)
        elif is_call(node, *_ARITHMETIC) and _is_float(node):
            for operand in (x for x in node.all_input_nodes if x not in late and not _is_float(x)):
                node.replace_input_with(operand, _as_float(node, operand))
    graph.eliminate_dead_code()


def before_layers(graph: Graph) -> list[Node]:
    """The work on integers that can be done ahead of every product with a weight, and all that leads to it."""
    late = _after_products(graph)
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        uses_integers = not all(map(_is_float, (node, *node.all_input_nodes)))
        if node.op == "call_function" and node not in late and (uses_integers or not found.isdisjoint(node.users)):
            found.add(node)
    return sorted(found)


def after_layers(graph: Graph) -> list[Node]:
    """The work after the last product whose result is too wide for the Neural Engine, such as joining the logits."""
    late, last = _after_products(graph), {graph.output_node()}
    for node in reversed(late):
        if not is_call(node, *_PRODUCTS) and last.issuperset(node.users):
            last.add(node)
    found: set[Node] = set()
    for node in sorted(last - {graph.output_node()}):
        is_wide = max(getattr(node.meta["val"], "shape", ()), default=0) > LONGEST_AXIS
        if is_wide or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return sorted(found)


def _after_products(graph: Graph) -> dict[Node, None]:
    """The products with a weight, and all that depends on one."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        sources = node.all_input_nodes if node.op == "call_function" else []
        has_weight = any(isinstance(constants.value(source), Deferred) for source in sources)
        if (has_weight and is_call(node, *_PRODUCTS)) or any(source in found for source in sources):
            found[node] = None
    return found


def _is_float(node: Node) -> bool:
    """Of several results, the first counts."""
    value = node.meta.get("val")
    first = value[0] if isinstance(value, list | tuple) else value
    return isinstance(first, torch.Tensor) and first.is_floating_point()


def _before(node: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    added = insert(node, target, *args, **kwargs)
    added.meta |= {key: node.meta[key] for key in ("module", "fp32") if key in node.meta}
    return added


def _as_float(user: Node, x: Node) -> Node:
    return _before(user, aten._to_copy.default, x, dtype=user.meta["val"].dtype)


def _blend(node: Node, late: dict[Node, None]) -> None:
    """An operand that is known early may be infinite, as a mask's fill is, so it is still chosen."""
    condition, chosen, other = node.args
    terms = []
    for operand, where in ((chosen, condition), (other, _before(node, aten.logical_not.default, condition))):
        if operand in late:
            terms.append(_before(node, aten.mul.Tensor, operand, _as_float(node, where)))  # type: ignore[arg-type]
        else:
            terms.append(_before(node, aten.where.self, where, operand, constants.add(node, torch.zeros(()), "zero")))
    become(node, aten.add.Tensor, *terms)


def _multiply_by_one_hot(node: Node) -> None:
    """Picks rows, such as the last token's."""
    x, index = argument(node, "self"), argument(node, "index")
    shape = x.meta["val"].shape
    if len(shape) > 1 and argument(node, "dim") % len(shape) == len(shape) - 2:
        rows = constants.add(node, torch.arange(shape[-2]), "rows")
        is_chosen = _before(node, aten.eq.Tensor, _before(node, aten.reshape.default, index, [-1, 1]), rows)
        become(node, aten.matmul.default, _as_float(node, is_chosen), x)
