"""Rewrites a language model's graph so that it computes the same from matrices that lose less when they are rounded.

A rotation spreads a few large weights or inputs over many channels (Ashkboos et al., QuaRot, 2024). Each rewrite here
is made only where the graph shows that it holds.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convert_cli.compress import inventory
from convert_cli.compress.derivation import derivation
from convert_cli.compress.stream import Stream
from convert_cli.compress.usage import WIDEST_MOMENT
from convert_cli.export import constants, tables
from convert_cli.export.interpreter import matrix_of
from convert_cli.precision import nodes
from convert_cli.source import bases, deferred
from convert_cli.source.bases import Basis
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten

# A tied table gets two square matrices beside it, so it must have many more rows than columns.
_LEAST_ROWS_PER_COLUMN = 16
# Tokenizers number their tokens roughly by frequency. In SmolLM2 this share of them has 60% of the head's loss.
_FREQUENT_SHARE = 1 / 24
_PRODUCT_GROUP = 64


@torch.no_grad()
def rewrite(graph: Graph, adds_products: bool) -> bool:
    """Returns whether the residual stream is now rotated. `adds_products` allows one small product in each MLP."""
    matrices = dict.fromkeys(filter(None, map(matrix_of, graph.nodes)))
    heads = [matrix for matrix in matrices if inventory.is_head(matrix)]
    if len(heads) != 1 or any(inventory.is_already_rounded(constants.value(matrix)) for matrix in matrices):
        return False
    rewriter, head = _Rewriter(graph), heads[0]
    rows, columns = constants.value(head).shape
    if columns > WIDEST_MOMENT:
        return False
    if is_large := rows >= _LEAST_ROWS_PER_COLUMN * columns and rewriter.is_whole(head):
        rewriter.whiten_if_tied(head)
    stream = Stream.find(graph)
    is_rotated = stream is not None and rewriter.rotate_stream(stream)
    for node in list(rewriter.gated_products()) if adds_products else ():
        rewriter.rotate_input(node)
    rewriter.finish()
    if is_large:
        head.meta[tables.FIRST_ROWS] = math.ceil(rows * _FREQUENT_SHARE / 32) * 32
    return is_rotated


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._bases = graph, dict[Node, Basis]()
        self._forms = Counter(node.target for node in graph.find_nodes(op="get_attr") if node.users)

    def is_whole(self, weight: Node) -> bool:
        """Whether it is all of a parameter, and the only form in which the model uses that."""
        tensor = constants.value(weight)
        made = derivation(tensor)
        return bool(made.path) and made.parameter.numel() == tensor.numel() and self._forms[weight.target] == 1

    def whiten_if_tied(self, table: Node) -> None:
        """One matrix after the lookup and one before the head undo it. A rotation of the stream goes into those."""
        lookups = [user for user in table.users if is_call(user, aten.embedding)]
        if not lookups or any(matrix_of(user) is not table for user in table.users):
            return
        tensor = constants.value(table)
        identity = torch.eye(tensor.shape[1])
        self._bases[table] = basis = Basis(whitening=bases.whitening(tensor), rotated_columns=len(identity))
        for user in list(table.users):
            if user in lookups:
                back = self._added(user, basis.columns(identity, back=True).T, f"{table.target}_after_lookup")
                nodes.after(user, aten.linear.default, back)
            else:
                forth = self._added(user, basis.inputs(identity).T, f"{table.target}_before_head")
                user.update_arg(0, nodes.before(user, aten.linear.default, user.args[0], forth))

    def rotate_stream(self, stream: Stream) -> bool:
        """A norm without its gain does not see a rotation, so the gain goes into the matrices that follow it."""
        weights = [matrix_of(node) for node in (*stream.writers, *stream.readers)]
        if not all(w and len(w.users) == 1 and (self.is_whole(w) or inventory.is_added(w)) for w in weights):
            return False
        gains = {product: _gain(product) for product in stream.readers.values() if product}
        if None in gains.values():
            return False
        for node in stream.writers:
            if is_call(node, aten.embedding):
                self._change(node, rotated_columns=stream.width)
            else:
                self._change(node, rotated_rows=True)
        for user, vector in stream.vectors:
            rotated = constants.as_weight(bases.rotate(deferred.whole(constants.value(vector))))
            user.replace_input_with(vector, nodes.changed(user, vector, rotated))
        for node, product in stream.readers.items():
            gain, scale = gains.get(product) or (None, 1.0)  # type: ignore[arg-type]
            self._change(node, scale, gain=gain, rotated_columns=stream.width)
        for product in gains:
            # What stays of the gain is its size, so that the matrices keep theirs, which suits fp16.
            vector = _constant_of(product)
            size = torch.full((stream.width,), _size(constants.value(vector)))
            product.replace_input_with(vector, nodes.changed(product, vector, constants.as_weight(size)))
        return True

    def gated_products(self) -> Iterator[Node]:
        """The last projections of gated MLPs. A few channels of their input are far larger than the rest."""
        for node in self._graph.find_nodes(op="call_function", target=aten.linear.default):
            x, weight = argument(node, "input"), matrix_of(node)
            if not (weight and len(weight.users) == 1 and self.is_whole(weight) and is_call(x, aten.mul)):
                continue
            shape, (rows, columns) = x.meta["val"].shape, constants.value(weight).shape
            is_gated = len(x.all_input_nodes) == 2 and not any(map(nodes.is_constant, x.all_input_nodes))
            is_rotated = self._bases.get(weight, Basis()).rotated_columns
            if is_gated and not is_rotated and len(shape) == 3 and columns > rows and columns % _PRODUCT_GROUP == 0:
                yield node

    def rotate_input(self, node: Node) -> None:
        """No rotation passes through the gate's product, so this one is computed, on small groups of channels."""
        x, rotation = argument(node, "input"), bases.rotate(torch.eye(_PRODUCT_GROUP)).T.contiguous()
        batch, _, width = x.meta["val"].shape
        groups = nodes.before(node, aten.reshape.default, x, [batch, -1, _PRODUCT_GROUP])
        rotated = nodes.before(node, aten.linear.default, groups, constants.add(node, rotation, "rotation"))
        node.update_arg(0, nodes.before(node, aten.reshape.default, rotated, [batch, -1, width]))
        self._change(node, rotated_columns=_PRODUCT_GROUP)

    def finish(self) -> None:
        for weight, basis in self._bases.items():
            changed = basis.of(constants.value(weight))
            weight.meta["constant"] = (
                constants.as_weight(deferred.whole(changed)) if inventory.is_added(weight) else changed
            )
        self._graph.eliminate_dead_code()

    def _change(self, user: Node, scale: float = 1.0, **steps: Any) -> None:
        weight = argument(user, "weight")
        self._bases[weight] = dataclasses.replace(self._bases.get(weight, Basis()), **steps)
        if scale != 1:
            weight.meta["constant"] = constants.value(weight) * scale

    @staticmethod
    def _added(user: Node, matrix: Tensor, path: str) -> Node:
        return constants.add(user, constants.as_weight(matrix.contiguous()), path)


def _constant_of(product: Node) -> Node:
    return next(filter(nodes.is_constant, product.all_input_nodes))


def _size(gain: Tensor) -> float:
    return 2.0 ** round(math.log2(float(deferred.whole(gain).square().mean().sqrt())))


def _gain(product: Node) -> tuple[Tensor, float] | None:
    """A norm's gain as the gate can make it from a parameter, and the factor from that to the gain over its size.

    The gate divides by it, so it may hold no zero.
    """
    tensor = constants.value(_constant_of(product))
    made = derivation(tensor)
    if not made.path or made.parameter.shape != tensor.shape:
        return None
    gain = made.parameter + made.offset
    values = deferred.whole(gain)
    is_usable = values.isfinite().all() and values.all() and torch.allclose(values * made.scale, deferred.whole(tensor))
    return (gain, made.scale / _size(tensor)) if is_usable else None
