"""Lowers norms so that nothing in them overflows fp16: each row is divided by its largest magnitude first."""

import math

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var, types
from torch.fx import Node

from coreml_patches import lowers
from coreml_patches.half.norms import MAGNITUDE, NORMALIZE

_HALF = np.finfo(np.float16)


@lowers(MAGNITUDE)
def magnitude(node: Node, x: Var, dims: list[int], eps: float) -> Var:
    _, peak, mean_square = _scaled(x, dims, eps)
    return mb.mul(x=mb.sqrt(x=mean_square), y=peak)


@lowers(NORMALIZE)
def normalize(node: Node, x: Var, dims: list[int], eps: float) -> Var:
    scaled, _, mean_square = _scaled(x, dims, eps)
    return mb.mul(x=scaled, y=mb.rsqrt(x=mean_square, epsilon=types.nptype_from_builtin(x.dtype)(0)))


def _scaled(x: Var, dims: list[int], eps: float) -> tuple[Var, Var, Var]:
    """`x / peak`, `peak`, and `(mean(x ** 2) + eps) / peak ** 2`, which is at most 2."""
    number = types.nptype_from_builtin(x.dtype)
    floor = max(math.sqrt(eps), float(_HALF.smallest_normal))
    peak = mb.reduce_max(x=mb.abs(x=x), axes=dims, keep_dims=True)
    peak = mb.clip(x=peak, alpha=number(floor), beta=number(max(floor, float(_HALF.max))))
    scaled = mb.real_div(x=x, y=peak)
    mean_square = mb.reduce_mean(x=mb.square(x=scaled), axes=dims, keep_dims=True)
    if not eps:
        return scaled, peak, mean_square
    share = mb.square(x=mb.real_div(x=number(floor), y=peak))
    if math.sqrt(eps) < floor:
        share = mb.mul(x=share, y=number(eps / floor**2))
    return scaled, peak, mb.add(x=mean_square, y=share)
