"""Ops that rearrange, repeat or copy. coremltools loses static sizes in them, and lacks `alias`."""

from collections.abc import Sequence
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.limits import is_empty
from coreml_patches.ops import shapes
from coreml_patches.ops.dtypes import cast, dtype_of
from coreml_patches.ops.shapes import Size, fx_shape, is_one
from coreml_patches.passes.no_ops import ASSERTIONS, COPIES
from coreml_patches.registry import lowers
from coreml_patches.rewriting import argument

aten = torch.ops.aten


@lowers(*ASSERTIONS)
def assertion(node: Node, *args: Any, **kwargs: Any) -> Sequence[Var]:
    return ()


@lowers(*COPIES, aten._to_copy.default)
def same_values(node: Node, x: Var, **options: Any) -> Var:
    return cast(x, dtype_of(node))


@lowers(aten.copy.default)
def copy(node: Node, x: Var, source: Var, non_blocking: bool = False) -> Var:
    source = cast(source, dtype_of(node))
    if source.rank > x.rank:
        source = mb.squeeze(x=source, axes=list(range(source.rank - x.rank)))
    return shapes.broadcast_like(source, x)


def _static_where_possible(node: Node, sizes: Sequence[Size]) -> list[Size]:
    return [traced if isinstance(traced, int) else size for traced, size in zip(fx_shape(node), sizes, strict=True)]


@lowers(aten.view.default, aten.reshape.default, aten._unsafe_view.default)
def view(node: Node, x: Var, sizes: Sequence[Size]) -> Var:
    return shapes.reshape(x, _static_where_possible(node, sizes))


@lowers(aten.expand.default)
def expand(node: Node, x: Var, sizes: Sequence[Size], implicit: bool = False) -> Var:
    return shapes.broadcast_to(x, _static_where_possible(node, sizes))


@lowers(aten.repeat.default)
def repeat(node: Node, x: Var, repeats: Sequence[Size]) -> Var:
    return shapes.tile(x, repeats)


@lowers(aten.permute.default)
def permute(node: Node, x: Var, dims: Sequence[int]) -> Var:
    return shapes.transpose(x, [dim % x.rank for dim in dims])


@lowers(aten.unsqueeze.default)
def unsqueeze(node: Node, x: Var, dim: int) -> Var:
    return mb.expand_dims(x=x, axes=[dim % (x.rank + 1)])


@lowers(aten.squeeze.dim, aten.squeeze.dims)
def squeeze(node: Node, x: Var, dims: int | Sequence[int]) -> Var:
    dims = [dims] if isinstance(dims, int) else dims
    axes = sorted(dim % x.rank for dim in dims if x.rank and is_one(fx_shape(node.args[0])[dim]))
    return mb.squeeze(x=x, axes=axes) if axes else x


@lowers(aten.flip.default)
def flip(node: Node, x: Var, dims: Sequence[int]) -> Var:
    return mb.reverse(x=x, axes=[dim % x.rank for dim in dims]) if x.rank and dims else x


@lowers(aten.cat.default)
def cat(node: Node, tensors: Sequence[Var], dim: int = 0) -> Var:
    sources = zip(argument(node, "tensors"), tensors, strict=True)
    parts = [cast(part, dtype_of(node)) for source, part in sources if not is_empty(source)]
    return mb.concat(values=parts, axis=dim % parts[0].rank) if len(parts) > 1 else parts[0]
