"""Rewrites a section's MIL for the Neural Engine: each projection becomes a 1x1 convolution.

A convolution takes rows `[..., width]` as `[1, width, 1, rows]`. A transpose of the last axis copies the whole tensor,
so values stay in that layout through norms, activations and sums, and from one layer to the next. They leave it only
for attention.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Operation, Var, types

from convert_cli.coremltools_internals import ScopeInfo, ScopeSource
from convert_cli.lower import passes, weight_placeholders

_ELEMENTWISE = {
    "abs", "add", "cast", "clip", "erf", "exp", "gelu", "identity", "inverse", "log", "maximum", "minimum", "mul",
    "pow", "real_div", "relu", "rsqrt", "sigmoid", "silu", "softplus", "sqrt", "square", "sub", "tanh",
}  # fmt: skip
_REDUCTIONS = {"reduce_max", "reduce_mean", "reduce_min", "reduce_sum"}
_RESHAPES = {"expand_dims", "reshape", "squeeze"}
_TO_CHANNELS, _TO_ROWS = [0, 3, 1, 2], [0, 2, 3, 1]


def suits(dtype: str, shape: Sequence[Any]) -> bool:
    """Whether a value that passes between sections should do so with its channels first."""
    return dtype == "fp16" and len(shape) == 3 and shape[0] == 1


def shape_of(shape: Sequence[Any]) -> tuple[int, ...]:
    return 1, shape[-1], 1, math.prod(shape[:-1])


def rewrite(function: Function, inputs: Collection[int], outputs: Collection[int]) -> Function:
    """A copy of the function. The inputs and outputs with these numbers have their channels first."""
    given = list(function.inputs.values())
    placeholders = {
        name: mb.placeholder(shape_of(x.shape) if number in inputs else x.shape, x.dtype, allow_rank0_input=True)
        for number, (name, x) in enumerate(function.inputs.items())
    }
    with Function(placeholders, opset_version=function.opset_version) as result:
        copier = _Copier(_leading_to_convolutions(function, [function.outputs[number] for number in outputs]))
        for number, (x, copy) in enumerate(zip(given, result.inputs.values(), strict=True)):
            (copier.computed if number in inputs else copier.plain)[x] = copy
        for op in function.operations:
            with _scope(op):
                copier.add(op)
        copies = []
        for number, x in enumerate(function.outputs):
            with _scope(x.op):
                copies.append(copier.channels(x) if number in outputs else copier.rows(x))
        result.set_outputs(copies)
    return result


def _scope(op: Operation | None) -> Any:
    """New ops keep the origin of the op that they stand for."""
    number = op and passes.origin(op)
    return nullcontext() if number is None else mb.scope(ScopeInfo(ScopeSource.EXIR_STACK_TRACE, [str(number)]))


def _leading_to_convolutions(function: Function, outputs: Sequence[Var]) -> set[Var]:
    found = set(outputs)
    for op in reversed(list(function.operations)):
        if op.op_type == "linear" or not found.isdisjoint(op.outputs):
            found.update(op.get_flattened_inputs())
    return found


class _Copier:
    """Copies ops into a new function, and makes each layout of a value when an op first needs it."""

    def __init__(self, leading: set[Var]) -> None:
        self._leading = leading
        # The copies of the old function's values: in their own shape, computed with channels first, and transposed.
        self.plain: dict[Var, Var] = {}
        self.computed: dict[Var, Var] = {}
        self._transposed: dict[Var, Var] = {}

    def add(self, op: Operation) -> None:
        if op.op_type in ("const", weight_placeholders.OP_TYPE):
            return
        if op.op_type == "linear" and op.x.dtype == types.fp16:
            self.computed[op.outputs[0]] = self._convolution(op)
        elif (results := self._with_channels_first(op)) is not None:
            self.computed.update(zip(op.outputs, _listed(results), strict=True))
        else:
            self.plain.update(zip(op.outputs, _listed(self._copy(op)), strict=True))

    def rows(self, x: Var) -> Var:
        if x not in self.plain:
            if x in self.computed:
                self.plain[x] = _reshaped(_transposed(self.computed[x], _TO_ROWS), x.shape)
            else:
                self.plain[x] = _constant(x, x.shape)
        return self.plain[x]

    def channels(self, x: Var) -> Var:
        if x.rank == 0:
            return self.rows(x)
        if x not in self.computed and x not in self._transposed:
            _, width, _, count = shape = shape_of(x.shape)
            if x.op and x.op.op_type == "const":
                moved = mb.const(val=np.ascontiguousarray(x.val.reshape(count, width).T).reshape(shape))
            elif x.op and x.op.op_type == weight_placeholders.OP_TYPE and x.rank == 1:
                moved = _constant(x, shape)
            elif x.op and x.op.op_type == "reshape" and _is_split(x, x.op.x):
                # Where heads are joined, this transpose merges with the one that put the tokens ahead of them.
                moved = _transposed(_reshaped(self.rows(x.op.x), (1, count, *x.op.x.shape[-2:])), _TO_ROWS)
            else:
                moved = _transposed(_reshaped(self.rows(x), (1, 1, count, width)), _TO_CHANNELS)
            self._transposed[x] = _reshaped(moved, shape)
        return self.computed[x] if x in self.computed else self._transposed[x]

    def _convolution(self, op: Operation) -> Var:
        has_bias = op.bias.val is None or op.bias.val.any()
        weight = _constant(op.weight, (*op.weight.shape, 1, 1))
        return mb.conv(x=self.channels(op.x), weight=weight, **({"bias": self.rows(op.bias)} if has_bias else {}))

    def _with_channels_first(self, op: Operation) -> Any:
        """The op's results, if an operand already has this layout and the op can keep it. Otherwise None."""
        kind, result, operands = op.op_type, op.outputs[0], op.get_flattened_inputs()
        if self._leading.isdisjoint(op.outputs) or not result.rank or not any(x in self.computed for x in operands):
            return None
        if kind in _ELEMENTWISE:
            data = {name: x for name, x in op.inputs.items() if name in ("x", "y")}
            if all(math.prod(x.shape[:-1]) in (1, math.prod(result.shape[:-1])) for x in data.values()):
                return self._copy(op, **{name: self.channels(x) for name, x in data.items()})
        elif kind in _RESHAPES and result.shape[-1] == op.x.shape[-1]:
            return self.channels(op.x)
        elif kind == "concat" and _is_last(op.axis, result):
            return self._copy(op, values=list(map(self.channels, op.values)), axis=1)
        elif kind == "split" and _is_last(op.axis, result):
            return self._copy(op, x=self.channels(op.x), axis=1)
        elif (kind in _REDUCTIONS or kind == "layer_norm") and result.rank == op.x.rank and _is_last(op.axes, result):
            return self._copy(op, x=self.channels(op.x), axes=[1])
        elif kind == "slice_by_index" and (start := _first_column(op)) is not None:
            return mb.slice_by_size(x=self.channels(op.x), begin=[0, start, 0, 0], size=shape_of(result.shape))
        return None

    def _copy(self, op: Operation, **changed: Any) -> Any:
        result = op.outputs[0]
        if op.op_type == "reshape" and op.x in self.computed and _is_split(op.x, result):
            # Where heads are split, this transpose merges with the one that puts them ahead of the tokens.
            heads = _reshaped(self.computed[op.x], (1, *result.shape[-2:], math.prod(result.shape[:-2])))
            return _reshaped(_transposed(heads, _TO_CHANNELS), result.shape)
        if op.op_type == "transpose":
            return _transposed(self.rows(op.x), op.perm.val)
        operands = {
            name: list(map(self.rows, x)) if isinstance(x, list | tuple) else self.rows(x)
            for name, x in op.inputs.items()
            if name not in changed
        }
        return getattr(mb, op.op_type)(**operands, **changed)


def _listed(results: Any) -> Sequence[Var]:
    return results if isinstance(results, list | tuple) else [results]


def _constant(x: Var, shape: Sequence[int]) -> Var:
    """A constant or a weight, with the same elements in another shape."""
    if x.op.op_type == "const":
        return mb.const(val=x.val.reshape(shape) if shape else x.val)
    return weight_placeholders.placeholder(int(x.op.number.val), tuple(shape), x.op.dtype.val)


def _is_split(joined: Var, split: Var) -> bool:
    """Whether `split` has the shape of `joined` with its last axis divided in two."""
    return split.rank > 2 and split.shape[-2] > 1 and math.prod(split.shape[-2:]) == joined.shape[-1]


def _is_last(axes: Var | None, x: Var) -> bool:
    return axes is not None and np.ravel(axes.val % x.rank).tolist() == [x.rank - 1]


def _first_column(op: Operation) -> int | None:
    """Where a slice starts, if all that it does is to take neighbouring columns."""
    if op.outputs[0].shape[:-1] != op.x.shape[:-1] or op.begin.val is None or np.any(op.stride.val != 1):
        return None
    return 0 if op.begin_mask.val[-1] else range(op.x.shape[-1])[op.begin.val[-1] :].start


def _reshaped(x: Var, shape: Sequence[int]) -> Var:
    if x.op and x.op.op_type == "reshape":
        x = x.op.x
    return x if tuple(x.shape) == tuple(shape) else mb.reshape(x=x, shape=np.array(shape, np.int32))


def _transposed(x: Var, order: Sequence[int]) -> Var:
    """Moving axes of size 1 is only a reshape, so a decoding step has almost no transposes."""
    order = [int(axis) % x.rank for axis in order]
    if x.op and x.op.op_type == "transpose":
        x, order = x.op.x, [int(x.op.perm.val[axis]) for axis in order]
    moved = [axis for axis in order if x.shape[axis] > 1]
    return _reshaped(x, [x.shape[axis] for axis in order]) if moved == sorted(moved) else mb.transpose(x=x, perm=order)
