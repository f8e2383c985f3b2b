"""Finds hand-written norms, whose squares overflow fp16 from a magnitude of 256, and names them.

`scaled_norms` lowers the two ops that take their place.
"""

import math
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from coreml_patches.rewriting import argument, become, insert, is_call

aten = torch.ops.aten


@torch.library.custom_op("coreml_patches::magnitude", mutates_args=())
def _magnitude(x: torch.Tensor, dims: list[int], eps: float) -> torch.Tensor:
    return (x.square().mean(dims, keepdim=True) + eps).sqrt()


@torch.library.custom_op("coreml_patches::normalize", mutates_args=())
def _normalize(x: torch.Tensor, dims: list[int], eps: float) -> torch.Tensor:
    return x / _magnitude(x, dims, eps)


_magnitude.register_fake(lambda x, dims, eps: x.new_empty([1 if i in dims else n for i, n in enumerate(x.shape)]))
_normalize.register_fake(lambda x, dims, eps: x.new_empty(x.shape))

MAGNITUDE = torch.ops.coreml_patches.magnitude.default
NORMALIZE = torch.ops.coreml_patches.normalize.default


@dataclass(frozen=True)
class _MeanSquare:
    """`max(factor * mean(x ** 2, dims) + eps, floor)`, with x less its mean where `centred`."""

    x: Node
    dims: list[int]
    keepdim: bool
    centred: bool
    factor: float
    eps: float
    floor: float


def fuse(graph: Graph) -> None:
    for node in list(graph.nodes):
        exponent = _exponent(node)
        if exponent in (0.5, -0.5) and (found := _match(node.args[0])):
            _replace(node, found, inverse=exponent < 0)
    graph.eliminate_dead_code()


def _exponent(node: object) -> object:
    if is_call(node, aten.pow.Tensor_Scalar):
        return node.args[1]  # type: ignore[attr-defined]
    return 0.5 if is_call(node, aten.sqrt) else -0.5 if is_call(node, aten.rsqrt) else None


def _positive_operand(node: Node, *targets: object) -> float | None:
    if is_call(node, *targets) and len(node.args) == 2 and not node.kwargs:
        operand = node.args[1]
        if isinstance(operand, int | float) and operand > 0:
            return float(operand)
    return None


def _match(node: Node) -> _MeanSquare | None:
    factor, scale, eps, floor = 1.0, None, None, None
    if floor := _positive_operand(node, aten.clamp.default, aten.clamp_min.default):
        node = node.all_input_nodes[0]
    if eps := _positive_operand(node, aten.add):
        node = node.all_input_nodes[0]
    if scale := _positive_operand(node, aten.mul, aten.div):
        factor = scale if is_call(node, aten.mul) else 1 / scale
        node = node.all_input_nodes[0]
    centred = is_call(node, aten.var.correction)
    if not centred and not is_call(node, aten.mean.dim, aten.sum.dim_IntList):
        return None
    x = node.all_input_nodes[0]
    if not centred:
        if _exponent(x) != 2 and not (is_call(x, aten.mul.Tensor) and x.args[0] is x.args[1]):
            return None
        x = x.all_input_nodes[0]
    value = x.meta["val"]
    if not value.is_floating_point() or value.dtype != node.meta["val"].dtype or value.dim() == 0:
        return None
    dims = sorted(dim % value.dim() for dim in argument(node, "dim") or range(value.dim()))
    count = math.prod(value.shape[dim] for dim in dims)
    if not is_call(node, aten.mean):
        correction = (1 if argument(node, "correction") is None else argument(node, "correction")) if centred else 0
        if not isinstance(count, int) or count <= correction:
            return None
        factor *= count / (count - correction) if centred else count
    return _MeanSquare(x, dims, argument(node, "keepdim"), centred, factor, eps or 0.0, floor or 0.0)


def _replace(root: Node, found: _MeanSquare, inverse: bool) -> None:
    x, eps = found.x, found.eps / found.factor
    if found.centred:
        x = insert(root, aten.sub.Tensor, x, insert(root, aten.mean.dim, x, found.dims, True))
    size = insert(root, MAGNITUDE, x, found.dims, eps)
    if found.factor != 1:
        size = insert(root, aten.mul.Tensor, size, math.sqrt(found.factor))
    if found.floor:
        size = insert(root, aten.clamp.default, size, math.sqrt(found.floor))
    if not found.keepdim:
        size = insert(root, aten.squeeze.dims, size, found.dims)

    # Dividing by the magnitude avoids its reciprocal, which is subnormal in fp16 from 16,384.
    for user in list(root.users):
        others = [operand for operand in user.args if operand is not root]
        is_product = inverse and is_call(user, aten.mul.Tensor)
        is_quotient = not inverse and is_call(user, aten.div.Tensor) and user.args[1] is root
        if not (is_product or is_quotient) or len(others) != 1 or not isinstance(others[0], Node):
            continue
        if others[0] is not x or found.floor or not found.keepdim:
            become(user, aten.div.Tensor, others[0], size)
        elif found.factor == 1:
            become(user, NORMALIZE, x, found.dims, eps)
        else:
            become(user, aten.mul.Tensor, insert(user, NORMALIZE, x, found.dims, eps), found.factor**-0.5)
    if inverse:
        become(root, aten.reciprocal.default, size)
    else:
        become(root, size.target, *size.args)  # type: ignore[arg-type]
