"""Symbolic sizes and Python's operators on them. coremltools lacks most of these."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.dtypes import Operand, cast, dtype_of
from coreml_patches.ops.shapes import product, reshape, size_of, sizes_of
from coreml_patches.registry import lowers

aten = torch.ops.aten


@lowers(aten.sym_size.int)
def sym_size(node: Node, x: Var, dim: int) -> Var:
    return cast(size_of(x, dim), torch.int32)


@lowers(aten.sym_numel.default)
def sym_numel(node: Node, x: Var) -> Var:
    return cast(product(sizes_of(x)), torch.int32)


@lowers(aten._local_scalar_dense.default, aten.item.default)
def item(node: Node, x: Var) -> Var:
    return reshape(x, [])


@lowers(operator.getitem)
def getitem(node: Node, results: Sequence[Var], index: int) -> Any:
    return results[index]


@lowers(torch.sym_float, torch.sym_int, math.trunc, operator.pos)
def convert(node: Node, x: Operand) -> Var:
    return cast(x, dtype_of(node))


@lowers(torch.sym_sum)
def sym_sum(node: Node, terms: Sequence[Operand]) -> Var:
    total = cast(terms[0], dtype_of(node))
    for term in terms[1:]:
        total = mb.add(x=total, y=cast(term, dtype_of(node)))
    return total
