"""Turns each cache of a static step into an input, which the caller holds, and its new keys or values into an output.

Attention then reads the cache with the new rows after it. The package has no state, and writes nothing.
"""

import torch
from torch.fx import Graph, Node

from convert_cli.export.cache import EXTEND, KEYS, VALUES
from convert_cli.torch_internals import detect_fake_mode
from coreml_patches.rewriting import argument, become, insert

aten = torch.ops.aten

_OUTPUT_STEMS = {KEYS: "newKeys", VALUES: "newValues"}
_MARK = "held_cache"


def hand_to_caller(graph: Graph) -> None:
    result = graph.output_node()
    outputs = result.all_input_nodes
    for node in graph.find_nodes(op="call_function", target=EXTEND):
        new = argument(node, "new")
        if new.meta.get("fp32"):
            # A cache holds fp16. This op is in fp16, so that this call sees the same numbers as later ones will.
            half = torch.finfo(torch.float16)
            new = insert(node, aten.clamp.default, new, half.min, half.max)
            new.meta["module"] = node.meta["module"]
        become(node, aten.cat.default, [_placeholder(node, new), new], 2)
        node.meta.pop("fp32", None)
        outputs.append(new)
    result.args = (tuple(outputs),)


def _placeholder(extend: Node, new: Node) -> Node:
    graph, (batch, heads, count, width) = extend.graph, new.meta["val"].shape
    # A name that ends in an underscore and a number would be taken for a value that passes between packages.
    stem, layer = str(argument(extend, "state").target).rpartition(".")[2].split("_")
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        cache = graph.placeholder(stem + layer)
    with detect_fake_mode(new.meta["val"]):  # type: ignore[union-attr]
        cache.meta["val"] = torch.empty(batch, heads, argument(extend, "span") - count, width)
    cache.meta[_MARK] = _OUTPUT_STEMS[stem] + layer
    return cache


def reads_cache(node: Node) -> bool:
    """Whether the node gives a cache's contents with the new rows, in either form."""
    return node.target is EXTEND or any(_MARK in source.meta for source in node.all_input_nodes)


def find(graph: Graph) -> dict[Node, tuple[Node, str]]:
    """For the input of each cache that the caller holds, the node of its new rows and their name as an output."""
    caches = (node for node in graph.find_nodes(op="placeholder") if _MARK in node.meta)
    return {cache: (next(iter(cache.users)).all_input_nodes[1], cache.meta[_MARK]) for cache in caches}
