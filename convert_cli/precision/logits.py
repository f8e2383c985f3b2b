"""Centres the logits where a large offset would cost them their digits: around 800, fp16 steps by 0.5.

The mean row is taken from the output head. That moves all of a position's logits alike, and so changes no probability.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convert_cli.export import constants
from convert_cli.export.interpreter import matrix_of
from convert_cli.precision import nodes
from convert_cli.precision.attention import rounded
from convert_cli.precision.ranges import Range, Ranges
from convert_cli.repairs import Repair
from convert_cli.source import deferred
from coreml_patches.rewriting import argument, become, is_call

aten = torch.ops.aten

# The mean KL divergence that the rounding of the logits may cause.
_TOLERANCE = 5e-5


@dataclass(frozen=True)
class OutputHead:
    node: Node
    # The factor between its result and the logits. It is None if more happens there, as with a soft cap.
    factor: float | None

    @staticmethod
    def find(graph: Graph) -> "OutputHead | None":
        (node,), factor, is_linear = graph.output_node().all_input_nodes, 1.0, True
        # One vector for a whole text, such as an embedding, is no set of logits to be shifted.
        if node.meta["val"].dim() < 3:
            return None
        while not (is_call(node, aten.linear) and matrix_of(node)):
            sources = [x for x in node.all_input_nodes if nodes.is_float(x) and not nodes.is_constant(x)]
            if len(sources) != 1:
                return None
            if is_call(node, aten.mul, aten.div) and isinstance(number := node.args[1], int | float):
                factor *= number if is_call(node, aten.mul) else 1 / number
            else:
                is_linear &= is_call(node, aten.add, *nodes.MOVES)
            (node,) = sources
        return OutputHead(node, factor if is_linear else None)


@dataclass(frozen=True)
class Offset:
    """The size of the head's mean result, the KL that rounding causes with and without it, and the centred range."""

    size: float
    error: float
    centred_error: float
    centred: Range

    @staticmethod
    def measure(results: Tensor, factor: float) -> "Offset":
        means = results.mean(-1, keepdim=True)
        centred = results - means
        p = (centred * factor).softmax(-1)

        def error(x: Tensor) -> float:
            moved = (rounded(x) - x) * factor
            moved -= (p * moved).sum(-1, keepdim=True)
            return float(((p * moved.square()).sum(-1).mean() / 2).nan_to_num(torch.inf))

        return Offset(float(means.abs().max()), error(results), error(centred), Range.of(centred))


def centre(head: OutputHead, offset: Offset, ranges: Ranges) -> Iterator[Repair]:
    if offset.error <= max(_TOLERANCE, 2 * offset.centred_error):
        return
    node, matrix, bias = head.node, argument(head.node, "weight"), argument(head.node, "bias")
    mean = deferred.mean_row(constants.value(matrix))
    lookups = [user for user in matrix.users if is_call(user, aten.embedding)]
    centred = nodes.changed(min([node, *lookups]), matrix, constants.value(matrix) - mean)
    if bias is not None:
        vector = deferred.whole(constants.value(bias))
        bias = nodes.changed(node, bias, constants.as_weight(vector - vector.mean()))
    become(node, aten.linear.default, node.args[0], centred, bias)
    ranges[node] = offset.centred
    # A tied embedding shares the centred table, and gets the mean back.
    for lookup in lookups:
        lookup.replace_input_with(matrix, centred)
        restored = nodes.after(lookup, aten.add.Tensor, constants.add(lookup, mean, f"{matrix.target}_mean"))
        ranges[restored] = ranges[lookup]
    detail = f"the logits lie up to {offset.size:,.0f} from zero: each position's mean is taken from them"
    yield Repair("shift logits", nodes.module(node), detail)
