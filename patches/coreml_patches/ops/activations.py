"""Activations. coremltools' `log_softmax` underflows, and its `softmax` drops the dtype and refuses a scalar."""

from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.dtypes import cast, dtype_of, scalar
from coreml_patches.ops.shapes import reshape, with_rank
from coreml_patches.registry import lowers

aten = torch.ops.aten


@lowers(aten.softmax.int, aten._softmax.default)
def softmax(node: Node, x: Var, dim: int, *dtype: Any, **options: Any) -> Var:
    result = mb.softmax(x=with_rank(cast(x, dtype_of(node)), 1), axis=dim)
    return result if x.rank else reshape(result, [])


@lowers(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(node: Node, x: Var, dim: int, *dtype: Any, **options: Any) -> Var:
    values = with_rank(cast(x, dtype_of(node)), 1)
    shifted = mb.sub(x=values, y=mb.reduce_max(x=values, axes=[dim], keep_dims=True))
    total = mb.reduce_sum(x=mb.exp(x=shifted), axes=[dim], keep_dims=True)
    result = mb.sub(x=shifted, y=mb.log(x=total, epsilon=scalar(0, dtype_of(node))))
    return result if x.rank else reshape(result, [])
