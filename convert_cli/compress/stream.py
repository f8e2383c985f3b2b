"""Finds the residual stream in a graph, and whether it can be rotated."""

from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from convert_cli.export import constants
from convert_cli.export.interpreter import matrix_of
from convert_cli.export.tracing import LAYER_OUTPUT
from convert_cli.precision import nodes
from coreml_patches.half.norms import NORMALIZE
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten


@dataclass
class Stream:
    width: int
    # The lookups and projections whose results are added to it.
    writers: list[Node] = field(default_factory=list)
    # The projections that read it, each with the product by a gain that lies between, if there is one.
    readers: dict[Node, Node | None] = field(default_factory=dict)
    # The constant vectors that are added to it, such as biases, each after the node that adds it.
    vectors: list[tuple[Node, Node]] = field(default_factory=list)

    @staticmethod
    def find(graph: Graph) -> "Stream | None":
        members = graph.find_nodes(op="call_function", target=LAYER_OUTPUT)
        if not members:
            return None
        stream, seen = Stream(members[0].meta["val"].shape[-1]), set(members)
        for node in members:
            sources, users = stream._sources(node), stream._users(node, None)
            if sources is None or users is None:
                return None
            members += (neighbour for neighbour in dict.fromkeys((*sources, *users)) if neighbour not in seen)
            seen.update(sources, users)
        return stream

    def _sources(self, node: Node) -> list[Node] | None:
        """The operands that carry the stream to `node`. None if it would not pass a rotation on."""
        if node.op != "call_function" or getattr(node.meta["val"], "shape", ())[-1:] != (self.width,):
            return None
        if matrix_of(node):
            self.writers.append(node)
            bias = argument(node, "bias") if is_call(node, aten.linear) else None
            return [] if bias is None or self._takes_vector(node, bias) else None
        if is_call(node, aten.add.Tensor, aten.sub.Tensor) and all(isinstance(x, Node) for x in node.args):
            return [x for x in node.all_input_nodes if not self._takes_vector(node, x)]
        is_norm = node.target is NORMALIZE and node.args[1] == [node.meta["val"].dim() - 1]
        return node.all_input_nodes[:1] if is_norm or _keeps_channels(node) else None

    def _takes_vector(self, user: Node, operand: Node) -> bool:
        if is_vector := getattr(constants.value(operand), "shape", None) == (self.width,):
            self.vectors.append((user, operand))
        return is_vector

    def _users(self, node: Node, gain: Node | None) -> list[Node] | None:
        """The users that carry the stream on. After a gain there may be only projections, and otherwise it is None."""
        carriers = []
        for user in node.users:
            if is_call(user, aten.linear) and matrix_of(user) and user.args[0] is node:
                self.readers[user] = gain
            elif is_call(user, aten.sym_size):
                continue
            elif gain is None and not self._is_gain(user):
                carriers.append(user)
            elif (gain and not _keeps_channels(user)) or self._users(user, gain or user) is None:
                return None
        return carriers

    def _is_gain(self, node: Node) -> bool:
        shapes = (getattr(constants.value(x), "shape", None) for x in node.all_input_nodes)
        return is_call(node, aten.mul.Tensor) and (self.width,) in shapes


def _keeps_channels(node: Node) -> bool:
    """Whether it only scales its first operand by a number, or picks and arranges its tokens."""
    if is_call(node, aten.mul, aten.div):
        factor = node.args[1]
        is_number = isinstance(factor, int | float) or getattr(constants.value(factor), "shape", None) == ()
        return is_number and not node.kwargs
    if is_call(node, aten.slice, aten.index_select):
        return argument(node, "dim") not in (-1, node.meta["val"].dim() - 1)
    if is_call(node, LAYER_OUTPUT, aten._to_copy, aten._unsafe_view, aten.alias, aten.clone, aten.reshape, aten.view):
        return nodes.is_float(node) and node.meta["val"].shape[-1:] == node.all_input_nodes[0].meta["val"].shape[-1:]
    return False
