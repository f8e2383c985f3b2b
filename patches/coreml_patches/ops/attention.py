"""Attention. coremltools drops `enable_gqa` and, from iOS 18, `scale`; a row with nothing visible comes out wrong."""

import math

import torch
from coremltools import target
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from coremltools.converters.mil.mil.block import is_current_opset_version_compatible_with
from torch.fx import Node

from coreml_patches.ops import shapes
from coreml_patches.ops.arithmetic import scaled
from coreml_patches.ops.dtypes import cast, dtype_of
from coreml_patches.ops.gathers import take
from coreml_patches.ops.shapes import choose, counting, size_of
from coreml_patches.registry import lowers
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten


def fits_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    heads = [x.shape[-3] for x in (query, key, value)] if enable_gqa else []
    return dropout_p == 0 and all(isinstance(size, int) for size in (query.shape[-1], *heads))


def _for_each_head(x: Var, heads: int) -> Var:
    if x.shape[-3] == heads:
        return x
    return take(x, mb.floor_div(x=counting(heads), y=heads // x.shape[-3]), x.rank - 3)


def _is_finite(mask: Node) -> bool:
    """Whether a float mask only chooses among finite constants, as transformers' masks do."""
    if is_call(mask, aten.where):
        return all(_is_finite(choice) for choice in mask.all_input_nodes[1:])
    if is_call(mask, aten.expand, aten.repeat, aten.reshape, aten.slice, aten.unsqueeze):
        return _is_finite(mask.all_input_nodes[0])
    if is_call(mask, aten.scalar_tensor, aten.full):
        value = mask.args[-1]
        return dtype_of(mask).is_floating_point and isinstance(value, int | float) and math.isfinite(value)
    # A caller that folds constants may leave the value here.
    known = mask.meta.get("constant")
    return isinstance(known, torch.Tensor) and known.is_floating_point() and bool(known.isfinite().all())


@lowers(aten.scaled_dot_product_attention.default, when=fits_attention)
def attention(
    node: Node,
    query: Var,
    key: Var,
    value: Var,
    attn_mask: Var | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Var:
    dtype = dtype_of(node)
    query, key, value = (cast(x, dtype) for x in (query, key, value))
    zero, hidden = cast(0, dtype), cast(-math.inf, dtype)
    if enable_gqa:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))

    bias = blind = None
    if is_causal:
        rows = shapes.along(counting(size_of(query, -2)), 0, 2)
        bias = choose(mb.greater_equal(x=rows, y=counting(size_of(key, -2))), zero, hidden)
    if attn_mask is not None:
        given = choose(attn_mask, zero, hidden) if dtype_of(attn_mask) == torch.bool else cast(attn_mask, dtype)
        bias = shapes.with_rank(given, 2) if bias is None else mb.add(x=bias, y=given)
        # PyTorch gives zeros for a row that sees nothing, where a softmax gives NaN.
        if is_causal or not _is_finite(argument(node, "attn_mask")):
            blind = mb.equal(x=mb.reduce_max(x=bias, axes=[-1], keep_dims=True), y=hidden)
        if shapes.is_one(bias.shape[-1]):
            bias = shapes.tile(bias, [*[1] * (bias.rank - 1), size_of(key, -2)])

    default = 1 / math.sqrt(query.shape[-1])
    batches = {x.shape[:-2] for x in (query, key, value)}
    if is_current_opset_version_compatible_with(target.iOS18) and query.rank >= 3 and len(batches) == 1:
        query = query if scale is None or math.isclose(scale, default) else scaled(query, scale / default)
        result = mb.scaled_dot_product_attention(query=query, key=key, value=value, attn_mask=bias)
    else:
        scores = mb.matmul(x=scaled(query, default if scale is None else scale), y=key, transpose_y=True)
        weights = mb.softmax(x=scores if bias is None else mb.add(x=scores, y=bias), axis=-1)
        result = mb.matmul(x=weights, y=value)
    return result if blind is None else choose(blind, zero, result)
