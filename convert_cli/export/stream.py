"""Scales down a residual stream that would pass fp16's largest number.

Norms do not see the scale of their input, so the stream can carry a power-of-two fraction of its values. The factor
goes into the weights that write to it and the epsilons that read it, and costs no precision and almost no op.
"""

import math

import torch
from torch.fx import Graph, Node

from convert_cli.export import constants
from convert_cli.export.tracing import LAYER_OUTPUT
from convert_cli.source.deferred import whole
from coreml_patches.half.norms import NORMALIZE
from coreml_patches.rewriting import argument, become, insert, is_call

aten = torch.ops.aten

_CEILING = 60_000.0
_PASSES_ON = (LAYER_OUTPUT, aten.view, aten.reshape, aten._unsafe_view)


def rescale(graph: Graph, expected_peak: float = 0.0) -> float:
    """Returns the factor. Where each branch ends in a norm, as in Gemma, the gains bound the stream."""
    stream = _stream(graph)
    bounds: dict[Node, torch.Tensor] = {}
    for node in stream:
        bounds[node] = _bound(node, bounds)
    peak = max([expected_peak, *(float(bound.max()) for bound in bounds.values())])
    if not _CEILING < peak < math.inf:
        return 1.0
    factor = 2.0 ** -math.ceil(math.log2(peak / _CEILING))
    readers = {user: None for node in stream for user in node.users if user not in stream or not _upstream(user)}
    for reader in readers:
        _read_scaled(reader, stream, factor)
    for node in stream:
        if not _upstream(node):
            _write_scaled(node, factor)
    graph.eliminate_dead_code()
    return factor


def _gain(node: Node) -> tuple[Node, Node | float] | None:
    """The two sides of a product with a constant."""
    if is_call(node, aten.mul):
        for x, gain in (node.args, node.args[::-1]):
            if not isinstance(gain, Node) or constants.value(gain) is not None:
                return x, gain  # type: ignore[return-value]
    return None


def _upstream(node: Node) -> list[Node]:
    """The operands whose scale becomes this node's. There are none where a branch joins the stream."""
    if is_call(node, *_PASSES_ON):
        return node.all_input_nodes[:1]
    if is_call(node, aten.add.Tensor) and not node.kwargs and all(isinstance(arg, Node) for arg in node.args):
        return [] if any(arg.op == "get_attr" for arg in node.all_input_nodes) else node.all_input_nodes
    product = _gain(node)
    return [product[0]] if product and _upstream(product[0]) else []


def _stream(graph: Graph) -> dict[Node, None]:
    members: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in members or is_call(node, LAYER_OUTPUT):
            members.update([node, *_upstream(node)])
    return dict.fromkeys(node for node in graph.nodes if node in members)


def _bound(node: Node, bounds: dict[Node, torch.Tensor]) -> torch.Tensor:
    """Per channel, the most that branches ending in a norm can have added. Other branches count as nothing."""
    total = sum((bounds[source] for source in _upstream(node)), torch.zeros(()))
    if not (product := _gain(node)):
        return total.max() if is_call(node, *_PASSES_ON[1:]) else total
    x, gain = product
    if is_call(x, NORMALIZE):
        total = torch.tensor(math.prod(x.meta["val"].shape[dim] for dim in argument(x, "dims")) ** 0.5)
    size = whole(constants.value(gain)).abs() if isinstance(gain, Node) else torch.tensor(abs(gain))
    return total * (size if size.dim() == 1 else size.max())


def _times(user: Node, constant: Node | float | None, factor: float) -> Node | float | None:
    if not isinstance(constant, Node):
        return constant and constant * factor
    return constants.add(user, constants.value(constant) * factor, str(constant.target))


def _has_constant_weights(node: Node) -> bool:
    return is_call(node, aten.linear) and all(arg.op == "get_attr" for arg in node.all_input_nodes[1:])


def _write_scaled(node: Node, factor: float) -> None:
    if product := _gain(node):
        become(node, aten.mul.Tensor, product[0], _times(node, product[1], factor))
    elif _has_constant_weights(node):
        become(node, aten.linear.default, node.args[0], *(_times(node, arg, factor) for arg in node.args[1:]))  # type: ignore[arg-type]
    else:
        with node.graph.inserting_before(node):
            unscaled = node.graph.node_copy(node)
        become(node, aten.mul.Tensor, unscaled, factor)


def _read_scaled(reader: Node, stream: dict[Node, None], factor: float) -> None:
    if is_call(reader, NORMALIZE):
        reader.update_arg(2, argument(reader, "eps") * factor**2)
    elif is_call(reader, aten.layer_norm, aten.native_layer_norm):
        operands = [argument(reader, name) for name in ("input", "normalized_shape", "weight", "bias")]
        become(reader, reader.target, *operands, argument(reader, "eps") * factor**2)  # type: ignore[arg-type]
    elif _has_constant_weights(reader):
        reader.update_arg(1, _times(reader, argument(reader, "weight"), 1 / factor))
    else:
        for source in stream.keys() & reader.all_input_nodes:
            reader.replace_input_with(source, insert(reader, aten.mul.Tensor, source, 1 / factor))
