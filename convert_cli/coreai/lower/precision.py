"""Says which nodes of an fp16 program compute in fp32, and keeps the constants of masks finite in fp16."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from convert_cli.export import constants
from convert_cli.export.scans import SCAN
from convert_cli.precision import nodes
from coreml_patches.half.casts import HIDDEN
from coreml_patches.rewriting import is_call

aten = torch.ops.aten

# Their results can be as large as the positions that go in.
_ARITHMETIC = (
    aten._to_copy, aten.abs, aten.add, aten.arange, aten.ceil, aten.clamp, aten.cumsum, aten.div, aten.floor, aten.full,
    aten.log, aten.log1p, aten.maximum, aten.minimum, aten.mul, aten.neg, aten.pow, aten.reciprocal, aten.remainder,
    aten.round, aten.scalar_tensor, aten.sqrt, aten.sub, aten.where,
)  # fmt: skip
_SOFTMAX = (aten.softmax, aten._softmax, aten.scaled_dot_product_attention)
# They need exact operands, and fp16 holds their results.
_COMPARISONS = (aten.eq, aten.ge, aten.gt, aten.le, aten.lt, aten.ne)
_ENDS = (*_SOFTMAX, *_COMPARISONS, aten.cos, aten.exp, aten.sigmoid, aten.sin, aten.tanh)
_BIASES = (aten.add, aten.maximum, aten.sub, aten.where)
_ON_MASKS = (
    aten.add, aten.cat, aten.clamp, aten.eq, aten.expand, aten.full, aten.full_like, aten.maximum, aten.minimum,
    aten.mul, aten.ne, aten.scalar_tensor, aten.where,
)  # fmt: skip
_FP16_MIN = torch.finfo(torch.float16).min


def in_fp32(ordered: Iterable[Node]) -> set[Node]:
    """The nodes that the precision plan names, the scans, and the arithmetic on positions, which fp16 rounds.

    A position stays exact until it meets the model's activations, or further on the way into a softmax: ALiBi's biases
    are large, and only their differences count.
    """
    wide: set[Node] = set()
    exact: set[Node] = set()
    for node in ordered:
        variable = [x for x in node.all_input_nodes if constants.value(x) is None]
        held = [x in exact for x in variable if nodes.is_float(x)]
        is_outer_product = nodes.is_product(node) and node.all_input_nodes[0].meta["val"].shape[-1:] == (1,)
        carries = is_call(node, *_ARITHMETIC) or nodes.is_move(node) or is_outer_product
        if (
            (is_call(node, *_ARITHMETIC) and nodes.is_float(node) and all(held) and _takes_integers(node, variable))
            or (held and all(held) and (carries or is_call(node, *_ENDS)))
            or (any(held) and is_call(node, *_BIASES, aten.scaled_dot_product_attention) and _reaches_softmax(node))
        ):
            wide.add(node)
            exact.update([] if is_call(node, *_ENDS) else [node])
        elif nodes.is_fp32(node) or node.target is SCAN:
            wide.add(node)
    return wide


def _takes_integers(node: Node, variable: list[Node]) -> bool:
    """The size that `full` takes is not a number that it computes with."""
    given = [x.meta["val"] for x in variable if not is_call(node, aten.full) or x is node.args[1]]
    return any(getattr(x, "dtype", torch.int64) in (torch.int32, torch.int64) for x in given)


def _reaches_softmax(node: Node, within: int = 8) -> bool:
    if is_call(node, *_SOFTMAX):
        return True
    passes_on = (
        nodes.is_move(node) or is_call(node, *_BIASES) or (is_call(node, aten.mul) and nodes.is_constant(node.args[1]))
    )
    return passes_on and within > 0 and any(_reaches_softmax(user, within - 1) for user in node.users)


def softened(operand: Any, user: Node) -> Any:
    """A mask's least number would become -inf in fp16, and make a NaN of a product with 0."""
    if nodes.is_fp32(user) or not is_call(user, *_ON_MASKS):
        return operand
    if isinstance(operand, torch.Tensor) and operand.is_floating_point():
        return operand.masked_fill(operand.isfinite() & (operand < _FP16_MIN), HIDDEN)
    return HIDDEN if isinstance(operand, float) and -torch.inf < operand < _FP16_MIN else operand
