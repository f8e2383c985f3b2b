"""Apple's composite ops: calls that a device knows by name and runs as one kernel.

Each has a body, which says what it means and is what the runtime for Linux runs. The names of the ops, their inputs and
their attributes are those of `coreai_torch.composite_ops`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from convert_cli.coreai import internals
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.values import Value, cast, columns, element, number, reshape, shape, size, transpose


def _call(name: str, operands: dict[str, Value], body: Callable[..., Value], **attributes: Any) -> Value:
    """Calls with equal attributes and types share one definition."""
    given, types = list(operands.values()), [x.type for x in operands.values()]
    declaration = internals.composite_declaration(name, list(operands), attributes)
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent:
        module = module.parent
    block = module.regions[0].blocks[0]
    known = [graph for graph in block.operations if "composite_decl" in graph.attributes]
    for graph in known:
        if graph.attributes["composite_decl"] == declaration and list(graph.type.inputs) == types:
            return graph(*given)[0]
    with ir.InsertionPoint.at_block_begin(block):
        graph = ops.GraphOp(
            f"{name}_{len(known)}", types, [], list(operands), private=True, no_inline=True, composite_decl=declaration
        )
    with graph.block:
        graph.outputs_spec = [("", body(*graph.arguments))]
    return graph(*given)[0]


def mean_square(x: Value, axes: list[int], eps: float) -> Value:
    """Takes fp32, in which the squares of fp16 numbers do not overflow."""
    return ops.broadcasting_add(ops.reduce_mean(ops.broadcasting_mul(x, x), axes), number(eps, x))


def normalised(x: Value, axes: list[int], eps: float) -> Value:
    return ops.broadcasting_mul(x, ops.rsqrt(mean_square(x, axes, eps)))


def rms_norm(x: Value, scale: Value, eps: float) -> Value:
    def body(x: Value, scale: Value) -> Value:
        return ops.broadcasting_mul(cast(normalised(cast(x, "f32"), [x.type.rank - 1], eps), element(x)), scale)

    return _call("rms_norm", {"input": x, "scale": scale}, body, axes=-1, eps=float(eps))


def layer_norm(x: Value, gamma: Value, beta: Value, eps: float) -> Value:
    axes = list(range(x.type.rank - gamma.type.rank, x.type.rank))

    def body(x: Value, gamma: Value, beta: Value) -> Value:
        wide = cast(x, "f32")
        result = cast(normalised(ops.broadcasting_sub(wide, ops.reduce_mean(wide, axes)), axes, eps), element(x))
        return ops.broadcasting_add(ops.broadcasting_mul(result, gamma), beta)

    return _call("layer_norm", {"input": x, "gamma": gamma, "beta": beta}, body, axes=axes, eps=float(eps))


def rope(x: Value, cos: Value, sin: Value) -> Value:
    """The tables are as wide as `x`, and the op takes their first halves."""
    half = x.type.shape[3] // 2

    def body(x: Value, cos: Value, sin: Value) -> Value:
        first, second, times = columns(x, 0, half), columns(x, half, 2 * half), ops.broadcasting_mul
        real = ops.broadcasting_sub(times(first, cos), times(second, sin))
        return ops.concat(3, [real, ops.broadcasting_add(times(second, cos), times(first, sin))])

    operands = {"input": x, "cos": columns(cos, 0, half), "sin": columns(sin, 0, half)}
    return _call("rope", operands, body, scale=1.0, base=10000.0, interleaved=False)


def attention(
    query: Value, key: Value, value: Value, mask: Value | None = None, *, scale: float | None, window: int = 0
) -> Value:
    """Without a `mask` to add, the last query stands at the last key and sees `window` keys, or all if that is 0."""

    def body(query: Value, key: Value, value: Value, mask: Value | None = None) -> Value:
        q, k, v = (cast(x, "f32") for x in (query, key, value))
        (_, heads, count, width), (_, shared, span, _) = shape(q), shape(k)
        q = ops.broadcasting_mul(q, number(width**-0.5 if scale is None else scale, q))
        scores = ops.broadcasting_batch_matmul(reshape(q, [1, shared, -1, width]), transpose(k))
        bias = _causal_mask(count, span, window) if mask is None else cast(mask, "f32")
        weights = ops.softmax(ops.broadcasting_add(reshape(scores, [1, heads, count, span]), bias), 3)
        result = ops.broadcasting_batch_matmul(reshape(weights, [1, shared, -1, span]), v)
        return cast(reshape(result, [1, heads, count, size(v, 3)]), element(query))

    operands = {"query": query, "key": key, "value": value} | ({} if mask is None else {"attn_mask": mask})
    scaling = {} if scale is None else {"scale": float(scale)}
    return _call("scaled_dot_product_attention", operands, body, is_causal=mask is None, window_size=window, **scaling)


def _causal_mask(count: Value, span: Value, window: int) -> Value:
    count, span = (ops.constant(n) if isinstance(n, int) else ops.shrink_dims(n, [0]) for n in (count, span))
    queries = ops.expand_dims(ops.range_(ops.broadcasting_sub(span, count), span, 1), [1])
    behind = ops.broadcasting_sub(queries, ops.range_(0, span, 1))
    visible = ops.broadcasting_greater(behind, -1)
    if window:
        visible = ops.broadcasting_and(visible, ops.broadcasting_greater(window, behind))
    return ops.broadcasting_where(visible, 0.0, float(np.finfo(np.float32).min))


def gather_mm(rows: Value, matrices: Value, chosen: Value) -> Value:
    """`[rows, 1, inputs]` times the chosen ones of `[experts, inputs, outputs]`."""

    def body(rows: Value, matrices: Value, chosen: Value) -> Value:
        return ops.broadcasting_batch_matmul(rows, ops.gather_nd(matrices, ops.expand_dims(cast(chosen, "si32"), [1])))

    # Apple's kernel takes unsigned indices alone.
    return _call(
        "gather_mm", {"lhs": rows, "rhs": matrices, "rhs_indices": cast(chosen, "ui16")}, body, num_batch_axes=0
    )
