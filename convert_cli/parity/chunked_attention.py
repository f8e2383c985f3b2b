"""Lets the model's own attention run on a long text without holding a score for every pair of tokens.

A large matrix of scores, or a large mask, is kept as the way to compute it. So is whatever follows from it row by row,
until a result is small again. That one is computed from a chunk of rows at a time, by the very ops that the model
called.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from convert_cli import torch_internals
from convert_cli.source import deferred
from convert_cli.torch_internals import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten

_LARGE_ELEMENTS = 1 << 26
_CHUNK_ELEMENTS, _LEAST_ROWS = 1 << 22, 16

_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__}
_COMPARISONS = {getattr(Tensor, form.format(name)) for name in ("ge", "gt", "le", "lt") for form in ("{}", "__{}__")}
_COPIES = {aten._to_copy, aten.alias, aten.detach}
# Their second argument is the axis that they work along.
_ALONG_AN_AXIS = {aten._softmax.default, aten.cat.default, aten.max.dim, aten.slice.Tensor}


class CannotChunk(Exception):
    """The model must run without chunks: it needs a matrix whole, or changed what one is to be computed from."""


class _Chunk:
    """Gives some rows of any tensor, computing those of each matrix once."""

    def __init__(self, rows: slice) -> None:
        self._rows = rows
        self._known: dict[int, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, _LazyMatrix):
            return tensor[..., self._rows, :] if tensor.dim() > 1 and tensor.shape[-2] > 1 else tensor
        if id(tensor) not in self._known:
            self._known[id(tensor)] = tensor.compute(self)
        return self._known[id(tensor)]


class _LazyMatrix(Tensor):
    compute: Callable[[_Chunk], Tensor]
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, compute: Callable[[_Chunk], Tensor]) -> "_LazyMatrix":
        self = torch_internals.wrapper(cls, shape, dtype)
        self.compute = compute
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(deferred.Deferred, deferred.whole, (args, kwargs or {}))
        matrix = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _LazyMatrix))
        if func is aten.expand.default:
            return _by_rows(lambda rows: rows.expand(*args[1][:-2], -1, args[1][-1]), args[:1], {})
        if torch_internals.schema(func).is_mutable or not _treats_rows_alone(func, args, matrix.dim()):
            raise CannotChunk(func)
        return _by_rows(func, args, kwargs)


def _treats_rows_alone(func: Any, args: Any, rank: int) -> bool:
    if func in _ALONG_AN_AXIS:
        keeps_rank = func is not aten.max.dim or args[2:] == (True,)
        return keeps_rank and args[1:2] in ((-1,), (rank - 1,))
    return torch.Tag.pointwise in func.tags or func.overloadpacket in _COPIES


class Chunking(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and isinstance(kwargs.get("attn_mask"), _LazyMatrix):
            return _by_rows(lambda query, **rest: func(query, *args[1:], **rest), args[:1], kwargs, *args[1:3])
        if (func in _PRODUCTS or func in _COMPARISONS) and not kwargs and all(map(_is_stack, args)):
            left, right = args
            if func in _COMPARISONS and _is_large(torch.broadcast_shapes(left.shape, right.shape)):
                return _by_rows(func, args, {})
            is_wanted = isinstance(left, _LazyMatrix) or _is_large((*left.shape[:-1], right.shape[-1]))
            if func in _PRODUCTS and is_wanted and not isinstance(right, _LazyMatrix):
                return _by_rows(lambda rows: func(rows, right), (left,), {}, right)
        return func(*args, **kwargs)


def computed(forward: Callable[[], Any]) -> Any:
    """In chunks if the model allows that, and otherwise whole."""
    with suppress(CannotChunk), Chunking():
        return forward()
    return forward()


def _is_stack(operand: Any) -> bool:
    return isinstance(operand, Tensor) and not isinstance(operand, deferred.Deferred) and operand.dim() > 2


def _is_large(shape: tuple[int, ...]) -> bool:
    return shape[-1] >= shape[-2] > 1 and math.prod(shape) > _LARGE_ELEMENTS


def _by_rows(func: Any, args: Any, kwargs: Any, *enclosed: Tensor) -> Any:
    """`func` makes each row of its results from that row of its operands, and from all that is `enclosed` in it."""
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    versions = [torch_internals.version(operand) for operand in (*operands, *enclosed)]
    count = max(operand.shape[-2] for operand in operands if operand.dim() > 1)

    def compute(chunk: _Chunk) -> Any:
        if versions != [torch_internals.version(operand) for operand in (*operands, *enclosed)]:
            raise CannotChunk
        own_args, own_kwargs = tree_map_only(Tensor, chunk, (args, kwargs))
        return func(*own_args, **own_kwargs)

    first = compute(_Chunk(slice(1)))
    # A slice stays a matrix however narrow it is, so that writing to it is noticed.
    if isinstance(first, Tensor) and (first.shape[-1] >= count or func is aten.slice.Tensor):
        return _LazyMatrix((*first.shape[:-2], count, first.shape[-1]), first.dtype, compute)
    step = max(_LEAST_ROWS, _CHUNK_ELEMENTS * count // max(map(Tensor.numel, operands)))
    parts = [compute(_Chunk(slice(start, start + step))) for start in range(0, count, step)]
    return tree_map(lambda *chunks: torch.cat(chunks, -2), *parts)
