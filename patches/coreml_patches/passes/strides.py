"""Ops that read a tensor's memory layout. MIL has no layouts, so they are resolved while the traced ones are known."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from coreml_patches.rewriting import argument, become, insert, is_call

aten = torch.ops.aten

RESOLVED = (aten.as_strided.default, aten.sym_storage_offset.default, aten.sym_stride.int)

_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "Max": torch.sym_max, "Min": torch.sym_min}
_OPERATORS |= {"FloorDiv": operator.floordiv, "Pow": operator.pow, "Mod": operator.mod, "PythonMod": operator.mod}


def resolve(graph: Graph) -> None:
    for node in list(graph.nodes):
        if is_call(node, aten.as_strided.default):
            _gather(node)
        elif is_call(node, *RESOLVED):
            become(node, operator.add, _computed(node, node.meta["val"]), 0)


def _computed(before: Node, size: Any) -> Node | int:
    """A traced size, computed from the sizes of the tensors ahead of `before`."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    for node in before.graph.nodes:
        if node is before:
            break
        for axis, own in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(own, torch.SymInt) and own.node.expr == expression:
                return insert(before, aten.sym_size.int, node, axis)
    if type(expression).__name__ not in _OPERATORS:
        raise NotImplementedError(f"The layout that {before.name} reads depends on {expression}, which is no size.")
    operation = _OPERATORS[type(expression).__name__]
    operands = [_computed(before, operand) for operand in expression.args]
    return functools.reduce(lambda a, b: insert(before, operation, a, b), operands)


def _owner(node: Any) -> Node:
    """The node whose memory `node` views."""
    while is_call(node, operator.getitem) or getattr(node.target, "is_view", False):
        source = node.args[0]
        if is_call(node, operator.getitem) and not getattr(source.target, "is_view", False):
            break
        node = source
    return node


def _gather(node: Node) -> None:
    source = node.all_input_nodes[0]
    owner = _owner(source)
    stored = owner.meta["val"]
    memory = insert(node, aten.reshape.default, insert(node, aten.permute.default, owner, stored.dim_order()), [-1])

    offset = argument(node, "storage_offset")
    if offset is None:
        offset = _computed(node, source.meta["val"].storage_offset())
    # A model's input arrives without what preceded it in the example's memory.
    offset = insert(node, operator.sub, offset, _computed(node, stored.storage_offset()))
    places = insert(node, aten.scalar_tensor.default, offset, dtype=torch.int64)
    for size, stride in zip(argument(node, "size"), argument(node, "stride"), strict=True):
        steps = insert(node, aten.mul.Tensor, insert(node, aten.arange.start_step, 0, size), stride)
        places = insert(node, aten.add.Tensor, insert(node, aten.unsqueeze.default, places, -1), steps)
    become(node, aten.index.Tensor, memory, [places])
