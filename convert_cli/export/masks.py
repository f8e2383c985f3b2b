"""Builds attention masks in a few ops. transformers still says which query may see which key.

Its own builder serves any batch and any pattern of padding, so it gathers the padding by an index that changes nothing.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import masking_utils

from convert_cli.export import constants
from coreml_patches.rewriting import is_call

aten = torch.ops.aten

_BROADCASTING = ("causal_mask_function", "sliding_window_overlay", "blockwise_overlay")

# Takes the cache positions of the keys, and tells which of them hold a token. None means that all do.
Filled = Callable[[torch.Tensor], torch.Tensor | None]


@contextmanager
def built_directly(padding: torch.Tensor | None, filled: Filled) -> Iterator[None]:
    """`padding` is the attention mask that the model is given, and `filled` says the same in fewer ops."""

    def build(**given: Any) -> torch.Tensor | None:
        mask = given.get("attention_mask")
        # Some models pass a mask of their own making, or a rule that works on one index at a time.
        is_odd = given.get("use_vmap") and not _is_stock(given["mask_function"])
        if is_odd or not given.keys() >= {"mask_function", "q_offset"} or not _is_same(mask, padding):
            return masking_utils.eager_mask(**given)
        count, span = given["q_length"], given["kv_length"]
        queries, keys = _counting(given["q_offset"], count).reshape(1, 1, -1, 1), _counting(given["kv_offset"], span)
        only = torch.zeros(1, 1, 1, 1, dtype=torch.long)
        visible = given["mask_function"](only, only, queries, keys)
        if mask is not None and (is_token := filled(keys)) is not None:
            visible = visible & is_token
        dtype = given.get("dtype", torch.float32)
        return torch.where(visible.expand(1, 1, count, span), torch.zeros((), dtype=dtype), torch.finfo(dtype).min)

    masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"] = build
    try:
        yield
    finally:
        del masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def _is_stock(rule: Any) -> bool:
    """Whether it only joins transformers' own rules for causal, sliding and image masks, which take whole tensors."""
    if not inspect.isfunction(rule) or rule.__module__ != masking_utils.__name__:
        return False
    if joined := inspect.getclosurevars(rule).nonlocals.get("mask_functions"):
        return all(map(_is_stock, joined))
    return rule.__qualname__.partition(".")[0] in _BROADCASTING


def _is_same(mask: torch.Tensor | None, padding: torch.Tensor | None) -> bool:
    """transformers passes on a boolean copy of the padding. A model that adds tokens of its own passes a wider one."""
    if mask is None or padding is None:
        return mask is None
    return mask.dim() == 2 and statically_known_true(mask.shape[1] == padding.shape[1])


def _counting(first: Any, count: Any) -> torch.Tensor:
    return torch.arange(count) + first if isinstance(first, torch.Tensor) else torch.arange(first, first + count)


def drop_true_terms(graph: Graph) -> None:
    """transformers joins a mask's rules by starting from `True`, which would cost an op on every step."""
    for node in list(graph.nodes):
        if is_call(node, aten.bitwise_and, aten.logical_and) and len(node.all_input_nodes) == 2:
            for term, other in (node.all_input_nodes, node.all_input_nodes[::-1]):
                known = constants.value(term)
                if known is not None and known.dtype == other.meta["val"].dtype == torch.bool and not known.dim():
                    node.replace_all_uses_with(other if known else node)
    graph.eliminate_dead_code()
