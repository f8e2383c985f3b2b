"""Larger inputs for a sample that was exported with dynamic shapes, to show that no size was frozen."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from conformance.aten.sample import Sample

# (size, the first size of all) -> a new size. Equal sizes stay equal: export leaves some that a kernel assumes to be
# equal unrelated, and the backward kernels then write out of bounds.
_GROWTHS = (
    lambda size, first: size + 1 + size % 3,
    lambda size, first: size + 1,
    # Doubling every size of a convolution in three dimensions makes it take hours.
    lambda size, first: size + 2,
    lambda size, first: size * 2,
    lambda size, first: size + (size == first),
)


def other_sizes(sample: Sample, traced: Sequence[Tensor]) -> list[list[Tensor]]:
    """One more set of inputs, if there is one that both the export's guards and PyTorch's kernel accept."""
    nodes = [size.node for tensor in traced for size in tensor.shape if isinstance(size, torch.SymInt)]
    symbols = {node.expr: node.hint for node in nodes if node.expr.is_Symbol}
    if not symbols:
        return []
    pinned = {size for constant in sample.constants for size in constant.shape}
    for grow in _GROWTHS:
        values = {symbol: size if size in pinned else grow(size, nodes[0].hint) for symbol, size in symbols.items()}
        if not _allowed(nodes[0].shape_env, values):
            continue
        shapes = [[_evaluated(size, values) for size in tensor.shape] for tensor in traced]
        inputs = [_grown(tensor, shape) for tensor, shape in zip(sample.inputs, shapes, strict=True)]
        if all(new.shape == old.shape for new, old in zip(inputs, sample.inputs, strict=True)):
            continue
        try:
            if all(result.numel() for result in sample.results(inputs)):
                return [inputs]
        except (RuntimeError, IndexError):
            continue
    return []


def _evaluated(size: Any, values: dict[sympy.Symbol, int]) -> int:
    return int(size.node.expr.subs(values)) if isinstance(size, torch.SymInt) else size


def _allowed(environment: Any, values: dict[sympy.Symbol, int]) -> bool:
    asserts = (check for checks in environment.deferred_runtime_asserts.values() for check in checks)
    conditions = (environment.replace(guard.expr) for guard in (*environment.guards, *asserts))
    relevant = (condition for condition in conditions if condition.free_symbols & values.keys())
    in_range = all(value in environment.var_to_range[symbol] for symbol, value in values.items())
    return in_range and all(condition.subs(values) != sympy.false for condition in relevant)


def _grown(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats elements, so that indices stay valid. Repeating the last keeps offsets in order too."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if new != old:
            steps = torch.arange(new)
            tensor = tensor.index_select(axis, steps.clamp(max=old - 1) if tensor.dtype == torch.int64 else steps % old)
    return tensor
