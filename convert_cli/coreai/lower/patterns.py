"""Finds the nodes that mean exactly what one of Apple's composite ops means. The graph is left as it is."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from convert_cli.export import constants
from convert_cli.export.interpreter import Interpreter
from convert_cli.export.pipeline import Plan
from coreml_patches.half.norms import NORMALIZE
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten


@dataclass(frozen=True)
class Match:
    # The name of a function in `composites`, and its arguments.
    composite: str
    operands: tuple[Node, ...]
    options: tuple[tuple[str, Any], ...] = ()


def finder(plan: Plan) -> Callable[[Node], Match | None]:
    window_of = functools.cache(functools.partial(_causal_window, plan))
    return lambda node: _causal_attention(node, window_of) or _scaled_norm(node) or _rotation(node)


def _shape(node: Node) -> torch.Size:
    return node.meta["val"].shape


def _scaled_norm(node: Node) -> Match | None:
    if is_call(node, aten.mul.Tensor) and len(node.all_input_nodes) == 2:
        for norm, scale in (node.all_input_nodes, node.all_input_nodes[::-1]):
            is_scale = norm.target is NORMALIZE and constants.value(scale) is not None
            if is_scale and norm.args[1] == [len(_shape(norm)) - 1] and _shape(scale) == _shape(norm)[-1:]:
                return Match("rms_norm", (norm.all_input_nodes[0], scale), (("eps", norm.args[2]),))
    return None


def _rotation(node: Node) -> Match | None:
    """`x * cos + cat(-second half, first half) * sin`, where the halves of each table are equal."""
    if not is_call(node, aten.add.Tensor) or node.kwargs:
        return None
    if not all(is_call(term, aten.mul.Tensor) and len(term.all_input_nodes) == 2 for term in node.args):  # type: ignore[union-attr]
        return None
    (x, cos), (turned, sin) = (term.all_input_nodes for term in node.args)  # type: ignore[union-attr]
    if not is_call(turned, aten.cat) or len(turned.all_input_nodes) != 2 or len(_shape(x)) != 4:
        return None
    (negated, first), width = turned.all_input_nodes, _shape(x)[3]
    if argument(turned, "dim") not in (-1, 3) or not is_call(negated, aten.neg) or not isinstance(width, int):
        return None
    halves = [_columns(half, x) for half in (first, negated.all_input_nodes[0])]
    is_rotation = halves == [range(width // 2), range(width // 2, width)] and width % 2 == 0
    fits = all(len(_shape(table)) == 4 and _shape(table)[1] == 1 and _is_doubled(table) for table in (cos, sin))
    return Match("rope", (x, cos, sin)) if is_rotation and fits else None


def _columns(node: Node, whole: Node) -> range | None:
    if not is_call(node, aten.slice) or node.all_input_nodes != [whole] or argument(node, "dim") not in (-1, 3):
        return None
    return range(_shape(whole)[3])[argument(node, "start") : argument(node, "end") : argument(node, "step")]


def _is_doubled(node: Node) -> bool:
    if len(node.all_input_nodes) != 1:
        return False
    if is_call(node, aten.cat):
        return len(argument(node, "tensors")) == 2 and argument(node, "dim") in (-1, len(_shape(node)) - 1)
    keeps_columns = is_call(node, aten.cos, aten.sin, aten.mul, aten._to_copy, aten.unsqueeze)
    return keeps_columns and _shape(node)[-1] != 1 and _is_doubled(node.all_input_nodes[0])


def _causal_attention(node: Node, window_of: Callable[[Node], int | None]) -> Match | None:
    """The export stacks the query heads that share a key head, and repeats the mask. Apple's op needs neither."""
    is_stacked = is_call(node, aten.reshape) and is_call(node.args[0], aten.scaled_dot_product_attention)
    fused: Any = node.args[0] if is_stacked else node
    if not is_call(fused, aten.scaled_dot_product_attention) or len(fused.args) != 4:
        return None
    queries, keys, values, mask = fused.args
    if is_stacked:
        if not is_call(queries, aten.reshape) or not is_call(mask, aten.repeat):
            return None
        queries, mask = queries.args[0], mask.args[0]
        if str(_shape(queries)[:3]) != str(_shape(node)[:3]) or len(_shape(node)) != 4:
            return None
    if (window := window_of(mask)) is None:
        return None
    return Match("attention", (queries, keys, values), (("scale", argument(fused, "scale")), ("window", window)))


def _causal_window(plan: Plan, mask: Node) -> int | None:
    """The window of a mask that is plainly causal, or 0 if it has none. The mask is computed at many sizes to tell."""
    # The first section holds all that needs no weight.
    needed, steps = {mask}, list[Node]()
    for node in reversed(plan.sections[0].nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
            steps.insert(0, node)
    reads_tokens = (
        x.op == "placeholder" and not is_call(node, aten.sym_size) for node in steps for x in node.all_input_nodes
    )
    if mask not in steps or any(reads_tokens) or plan.interface.cache is None:
        return None

    def computed(count: int, end: int) -> torch.Tensor:
        found: dict[Node, Any] = {
            node: [torch.empty(1, n)] for node, n in zip(plan.inputs.values(), (count, end), strict=True)
        }
        for node in steps:
            found[node] = Interpreter(1).evaluate(node, found)
        return found[mask][0]

    most = plan.interface.cache.positions
    window = int((computed(1, most) == 0).sum())
    for end in {most, *(min(most, 3**power) for power in range(most.bit_length()))}:
        for count in {1, min(end, 19)}:
            actual = computed(count, end)
            behind = torch.arange(end - count, end)[:, None] - torch.arange(end)[-actual.shape[-1] :]
            visible = ((behind >= 0) & (behind < window))[None, None]
            if actual.shape != visible.shape or not torch.where(visible, actual == 0, actual < -1e9).all():
                return None
    return window % most
