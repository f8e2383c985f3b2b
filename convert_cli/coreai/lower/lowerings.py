"""Lowers the ops that Apple's converter lacks, or cannot lower with flexible sizes.

Each takes its op's arguments. One that returns `NotImplemented` leaves that call to Apple's converter.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from convert_cli.coreai import values
from convert_cli.coreai.internals import ops
from convert_cli.coreai.lower import composites
from convert_cli.coreai.values import END, Size, Value, cast, element, number, part, reshape, shape, size, transpose
from convert_cli.export.expert_products import ROUTED
from convert_cli.export.scans import SCAN
from coreml_patches.half.norms import MAGNITUDE, NORMALIZE

aten = torch.ops.aten

LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.matmul.default: ops.broadcasting_batch_matmul,
    torch.sym_max: ops.broadcasting_maximum,
}


def lowers(*targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS.update(dict.fromkeys(targets, function))
        return function

    return register


def _filled(sizes: list[int], value: float, like: Value) -> Value:
    return ops.constant(np.full(sizes, value, values.DTYPES[element(like)]))


@lowers(aten.linear.default)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = ops.broadcasting_batch_matmul(x, transpose(weight))
    return product if bias is None else ops.broadcasting_add(product, bias)


@lowers(ROUTED)
def routed(x: Value, matrices: Value, chosen: Value, inputs_last: bool) -> Value:
    matrices = transpose(matrices) if inputs_last else matrices
    return ops.shrink_dims(composites.gather_mm(ops.expand_dims(x, [1]), matrices, chosen), [1])


@lowers(aten.scaled_dot_product_attention.default)
def attention(query: Value, key: Value, value: Value, mask: Value, *, scale: float | None = None) -> Value:
    return composites.attention(query, key, value, mask, scale=scale)


@lowers(aten.softmax.int)
def softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return ops.softmax(x, dim % x.type.rank)


@lowers(aten.layer_norm.default)
def layer_norm(
    x: Value, sizes: list[int], weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5, *_: Any
) -> Value:
    gamma, beta = (_filled(sizes, usual, x) if given is None else given for given, usual in ((weight, 1), (bias, 0)))
    return composites.layer_norm(x, gamma, beta, eps)


@lowers(NORMALIZE)
def normalize(x: Value, dims: list[int], eps: float) -> Value:
    if dims == [x.type.rank - 1] and isinstance(width := size(x, -1), int):
        return composites.rms_norm(x, _filled([width], 1, x), eps)
    return composites.normalised(cast(x, "f32"), dims, eps)


@lowers(MAGNITUDE)
def magnitude(x: Value, dims: list[int], eps: float) -> Value:
    return ops.sqrt(composites.mean_square(cast(x, "f32"), dims, eps))


@lowers(aten.std.correction)
def std(x: Value, dim: list[int], *, correction: float | None = None, keepdim: bool = False) -> Value:
    x, axes = cast(x, "f32"), [axis % x.type.rank for axis in dim]
    count = math.prod(size(x, axis) for axis in axes)
    variance = composites.mean_square(ops.broadcasting_sub(x, ops.reduce_mean(x, axes)), axes, 0.0)
    result = ops.sqrt(ops.broadcasting_mul(variance, count / (count - (1 if correction is None else correction))))
    return result if keepdim else ops.shrink_dims(result, axes)


@lowers(aten.logsumexp.default)
def logsumexp(x: Value, dim: list[int], keepdim: bool = False) -> Value:
    x, axes = cast(x, "f32"), [axis % x.type.rank for axis in dim]
    peak = ops.reduce_max(x, axes)
    result = ops.broadcasting_add(ops.log(ops.reduce_sum(ops.exp(ops.broadcasting_sub(x, peak)), axes)), peak)
    return result if keepdim else ops.shrink_dims(result, axes)


@lowers(aten.sort.default)
def sort(x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    return [sorting(x, dim % x.type.rank, descending, True) for sorting in (ops.sort, ops.argsort)]


@lowers(aten.index_put.default)
def index_put(x: Value, indices: list[Value | None], new: Value, accumulate: bool = False) -> Value:
    """Only the filling of a mask with one number is done here."""
    mask, *others = indices
    if others or accumulate or mask is None or element(mask) != "i1" or new.type.rank:
        return NotImplemented
    if mask.type.rank < x.type.rank:
        mask = ops.expand_dims(mask, list(range(mask.type.rank, x.type.rank)))
    return ops.broadcasting_where(mask, cast(new, element(x)), x)


@lowers(aten.softplus.default)
def softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """It is computed in fp32, because a small result is the logarithm of a number just above 1."""
    x = ops.broadcasting_mul(cast(x, "f32"), float(beta))
    tail = ops.log(ops.broadcasting_add(ops.exp(ops.broadcasting_mul(ops.abs_(x), -1.0)), 1.0))
    return ops.broadcasting_divide(ops.broadcasting_add(ops.relu(x), tail), float(beta))


@lowers(aten.full.default)
def full(sizes: list[Size], value: Any, **_: Any) -> Value:
    """The value may be a flexible size. Like any result, this one is then cast to its node's type."""
    one = reshape(ops.constant(value) if isinstance(value, int | float) else value, [1] * len(sizes))
    if not sizes:
        return one
    wanted = ops.cast(values.vector(sizes), np.uint32)
    return ops.BroadcastToOp(one, wanted, results=[values.tensor_type(sizes, element(one))]).result


@lowers(aten.scalar_tensor.default)
def scalar_tensor(value: Any, **_: Any) -> Value:
    return full([], value)


@lowers(aten.scatter.value)
def scatter_value(x: Value, dim: int, index: Value, value: float) -> Value:
    updates = ops.broadcasting_add(cast(ops.broadcasting_mul(index, 0), element(x)), number(value, x))
    return ops.scatter_along_axis(x.type, x, index, updates, dim % x.type.rank)


@lowers(aten.select.int)
def select(x: Value, dim: int, index: Size) -> Value:
    dim %= x.type.rank
    if isinstance(index, int) and index < 0:
        index = length + index if isinstance(length := size(x, dim), int) else ops.broadcasting_add(length, index)
    stop = index + 1 if isinstance(index, int) else ops.broadcasting_add(index, 1)

    def at_dim(own: Any, others: list[Any]) -> list[Any]:
        return [*others[:dim], own, *others[dim + 1 :]]

    rank = x.type.rank
    return ops.shrink_dims(
        part(x, at_dim(index, [0] * rank), at_dim(stop, [END] * rank), at_dim(1, x.type.shape)), [dim]
    )


@lowers(SCAN)
def scan(q: Value, k: Value, v: Value, decay: Value, rate: Value | None, state: Value) -> list[Value]:
    """A loop over the tokens. The values only give the results their shape: every row is overwritten."""
    (tokens, heads, width), kept = shape(v), ops.exp(decay)
    first = ops.constant([0])
    (_, results, last), (test, body) = ops.while_([first.type, v.type, state.type], [first, v, state])
    with test:
        ops.condition(
            reshape(ops.broadcasting_greater(values.vector([tokens]), test.arguments[0]), []), *test.arguments
        )
    with body:
        at, rows, state = body.arguments

        def current(x: Value) -> Value:
            """The token's operand as `[heads, 1, size]`. A single head is left to broadcast."""
            own = ops.gather_nd(x, at)
            if size(own, 0) not in (1, heads):
                own = ops.gather_nd(own, np.arange(heads, dtype=np.int32)[:, None] // (heads // size(own, 0)))
            return ops.expand_dims(own, [1])

        key, value, state = current(k), current(v), ops.broadcasting_mul(state, transpose(current(kept)))
        if rate is not None:
            missing = ops.broadcasting_sub(value, ops.broadcasting_batch_matmul(key, state))
            value = ops.broadcasting_mul(current(rate), missing)
        state = ops.broadcasting_add(state, ops.broadcasting_mul(transpose(key), value))
        row, following = (
            reshape(ops.broadcasting_batch_matmul(current(q), state), [1, heads, width]),
            ops.broadcasting_add(at, 1),
        )
        ops.yield_([following, values.updated(rows, [at, 0, 0], [following, heads, width], row), state])
    return [results, last]
