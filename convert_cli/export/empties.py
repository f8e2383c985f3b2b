"""Removes the writes of empty slices, since Core ML has no empty tensors."""

import torch
from torch.fx import Graph

from coreml_patches.limits import is_empty
from coreml_patches.rewriting import argument

aten = torch.ops.aten


def remove(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.slice_scatter.default):
        if is_empty(argument(node, "src")):
            node.replace_all_uses_with(node.all_input_nodes[0])
