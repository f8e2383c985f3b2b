"""Finds the routers of a graph, which the package records so that the gate need not guess them."""

import torch
from torch.fx import Graph

from convert_cli.export.sections import model_path


def find(graph: Graph) -> tuple[str, ...]:
    """The modules that choose by rank. A `topk` whose indices go unused chooses nothing."""
    ranked = graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default)
    choices = (node for node in ranked if any(user.args[1] == 1 and user.users for user in node.users))
    return tuple(dict.fromkeys(model_path(node.meta["module"]) for node in choices))
