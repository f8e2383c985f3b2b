"""Splits very large embedding tables and output heads by rows. Core ML has failed on a tensor of 2 GB."""

import itertools
import math
import re

import torch
from torch.fx import Graph, Node

from convert_cli.export import constants
from coreml_patches.rewriting import argument, become, insert, is_call

aten = torch.ops.aten

MOST_ELEMENTS = 1 << 28
# Rows share palettes in groups, and a part should hold whole groups.
_ALIGNMENT = 32
# A table with this key in its `meta` gets a part that holds only so many first rows.
FIRST_ROWS = "first_rows"


def split(graph: Graph, most_elements: int, most_rows: int | None = None) -> None:
    """`most_rows` limits the matrices of projections. A tied embedding is split as its head is."""
    for node in list(graph.nodes):
        table = constants.value(node)
        if not isinstance(table, torch.Tensor) or table.dim() != 2 or not table.numel():
            continue
        most = max(1, most_elements // table.shape[1])
        if most_rows and any(is_call(user, aten.linear) for user in node.users):
            most = min(most, most_rows)
        first = min(node.meta.get(FIRST_ROWS, 0), most // _ALIGNMENT * _ALIGNMENT)
        if len(table) <= most and not first:
            continue
        rows = math.ceil((len(table) - first) / math.ceil((len(table) - first) / most))
        if most >= _ALIGNMENT:
            rows = min(math.ceil(rows / _ALIGNMENT), most // _ALIGNMENT) * _ALIGNMENT
        bounds = sorted({0, *range(first, len(table), rows), len(table)})
        parts = {
            start: constants.add(node, table[start:stop], f"{node.target}.from_{start}")
            for start, stop in itertools.pairwise(bounds)
        }
        for user in list(node.users):
            if is_call(user, aten.embedding):
                _look_up(user, parts)
            elif is_call(user, aten.linear) and user.args[1] is node:
                _project(user, parts)
    graph.eliminate_dead_code()


def unsplit(path: str) -> str:
    """The path that a user knows a table by, from the path that `split` gave one of its parts."""
    return re.sub(r"\.from_\d+$", "", path)


def _look_up(user: Node, parts: dict[int, Node]) -> None:
    ids, result = argument(user, "indices"), None
    for start, part in parts.items():
        local = insert(user, aten.sub.Tensor, ids, start) if start else ids
        inside = insert(user, aten.clamp.default, local, 0, len(constants.value(part)) - 1)
        found = insert(user, aten.embedding.default, part, inside)
        if result is not None:
            is_here = insert(user, aten.unsqueeze.default, insert(user, aten.ge.Scalar, ids, start), -1)
            found = insert(user, aten.where.self, is_here, found, result)
        result = found
    assert result is not None
    user.replace_all_uses_with(result)


def _project(user: Node, parts: dict[int, Node]) -> None:
    bias, products = argument(user, "bias"), []
    for start, part in parts.items():
        stop = start + len(constants.value(part))
        share = bias and constants.add(user, constants.value(bias)[start:stop], f"{bias.target}.from_{start}")
        products.append(insert(user, aten.linear.default, user.args[0], part, share))
    become(user, aten.cat.default, products, -1)
