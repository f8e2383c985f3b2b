"""Learned positions for the models that do not take `position_ids` as they are."""

from typing import Any

import torch
from torch.fx import Graph, Node

from convert_cli.export import constants
from convert_cli.export.cache import FIRST_SLOT
from coreml_patches.rewriting import argument, insert, is_call

aten = torch.ops.aten


def first(model: Any) -> int:
    """RoBERTa and its kin number positions from just after the padding token's id."""
    counters = (module for module in model.modules() if hasattr(module, "create_position_ids_from_input_ids"))
    return next((module.padding_idx + 1 for module in counters if hasattr(module, "position_embeddings")), 0)


def count_from_first_slot(graph: Graph, mask: Node) -> None:
    """Mends each table that is looked up by the cache's length, which is one too many where slot 0 is unused."""
    counted, settled = {mask}, set()
    unused = None
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        if node.target is FIRST_SLOT:
            unused = node
        elif is_call(node, aten.embedding, aten.index_select) and constants.value(node.args[0]) is not None:
            slots = argument(node, "indices" if is_call(node, aten.embedding) else "index")
            if unused and slots in counted and slots not in settled:
                node.replace_input_with(slots, insert(node, aten.sub.Tensor, slots, unused))
        if node is unused or not settled.isdisjoint(sources):
            settled.add(node)
        if not counted.isdisjoint(sources):
            counted.add(node)
