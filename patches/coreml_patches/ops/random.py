"""Random numbers. coremltools reads these ops' arguments as TorchScript passes them."""

from collections.abc import Sequence
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from coreml_patches.ops.shapes import Size, pack, reshape, sizes_of
from coreml_patches.registry import lowers

aten = torch.ops.aten


@lowers(aten.rand.default, aten.randn.default)
def draw(node: Node, sizes: Sequence[Size], **options: Any) -> Var:
    op = mb.random_normal if "randn" in str(node.target) else mb.random_uniform
    result = op(shape=pack(sizes or [1]))
    return result if sizes else reshape(result, [])


@lowers(aten.rand_like.default, aten.randn_like.default)
def draw_like(node: Node, x: Var, **options: Any) -> Var:
    return draw(node, sizes_of(x))


@lowers(aten.randperm.default)
def randperm(node: Node, count: Size, **options: Any) -> Var:
    return mb.argsort(x=mb.random_uniform(shape=pack([count])), axis=0)
