"""Stops coremltools' graph passes where they would change a result. The passes' private names are imported here."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.backend.mil.passes.fuse_pow2_sqrt import fuse_pow2_sqrt
from coremltools.converters.mil.mil import Block, Operation, Var, types
from coremltools.converters.mil.mil.passes.defs import optimize_activation, optimize_tensor_operation
from coremltools.converters.mil.mil.passes.defs.cleanup.const_deduplication import const_deduplication
from coremltools.converters.mil.mil.passes.defs.cleanup.fuse_reduce_mean import fuse_reduce_mean
from coremltools.converters.mil.mil.passes.defs.optimize_activation import fuse_leaky_relu
from coremltools.converters.mil.mil.passes.defs.optimize_conv import fuse_conv_bias, fuse_conv_scale
from coremltools.converters.mil.mil.passes.defs.optimize_elementwise_binary import (
    divide_to_multiply,
    fuse_elementwise_to_batchnorm,
    rank0_expand_dims_swap,
    select_optimization,
)
from coremltools.converters.mil.mil.passes.defs.optimize_linear import fuse_linear_bias, fuse_matmul_weight_bias
from coremltools.converters.mil.mil.passes.defs.optimize_repeat_ops import cast_optimization
from coremltools.converters.mil.mil.passes.defs.optimize_tensor_operation import use_reflection_padding
from coremltools.converters.mil.mil.passes.helper import block_context_manager
from coremltools.converters.mil.mil.types.symbolic import is_symbolic

REPLACEMENTS: list[tuple[Any, str, Any]] = []

Condition = Callable[..., bool]


def _only_if(owner: type, name: str = "_try_to_transform") -> Callable[[Condition], Condition]:
    """Let one step of a pass run only where the condition holds of its arguments."""

    def record(condition: Condition) -> Condition:
        step, is_static = getattr(owner, name), isinstance(vars(owner)[name], staticmethod)

        @functools.wraps(step)
        def guarded(*args: Any) -> Any:
            return step(*args) if condition(*args[0 if is_static else 1 :]) else None

        REPLACEMENTS.append((owner, name, staticmethod(guarded) if is_static else guarded))
        return condition

    return record


def _other_operand(op: Operation, of: Operation) -> Var:
    return op.y if op.x is of.outputs[0] else op.x


def _keeps_type(op: Operation, user: Operation) -> bool:
    return types.is_float(op.outputs[0].dtype) and user.outputs[0].shape == op.outputs[0].shape


@_only_if(fuse_pow2_sqrt, "apply")
def _square_and_root_cancel(program: Any) -> bool:
    """The pass takes both sqrt(x ** 2) and sqrt(x) ** 2 for x. With a negative x, neither is."""
    return False


@_only_if(fuse_elementwise_to_batchnorm)
def _scale_and_shift_is_a_batch_norm(mul: Operation, add: Operation, block: Block) -> bool:
    """The `batch_norm` that the pass makes has an epsilon, which scales the result."""
    return False


@_only_if(select_optimization, "try_to_transform_inf_const_selection")
def _selecting_infinity_is_adding_it(select: Operation, *values: Any) -> bool:
    """The sum is NaN wherever the hidden element is NaN or the other infinity."""
    return False


@_only_if(fuse_matmul_weight_bias)
def _is_linear_layer(matmul: Operation, add: Operation, block: Block) -> bool:
    """The pass gets `bias - x @ w` backwards, and adds the bias of `w @ x` along the wrong axis."""
    in_order = matmul.x.val is None and (add.op_type == "add" or add.x is matmul.outputs[0])
    return in_order and _keeps_type(matmul, add) and matmul.outputs[0] not in block.outputs


@_only_if(fuse_linear_bias)
def _is_bias(linear: Operation, add: Operation, block: Block) -> bool:
    """The pass drops the axes that a bias adds by broadcasting, and fails on a scalar."""
    return _keeps_type(linear, add) and _other_operand(add, linear).rank > 0


def _folds_into_weights(conv: Operation, user: Operation) -> bool:
    constant = conv.weight.val is not None and (conv.bias is None or conv.bias.val is not None)
    plain = conv.op_type == "conv" or (conv.groups.val == 1 and conv.x.rank < 5)
    return constant and plain and _keeps_type(conv, user)


@_only_if(fuse_conv_scale)
def _is_scaled_convolution(conv: Operation, scale: Operation) -> bool:
    """The pass takes `c / conv` for `conv / c`, and mixes up the groups of a transposed convolution."""
    return (scale.op_type == "mul" or scale.x is conv.outputs[0]) and _folds_into_weights(conv, scale)


@_only_if(fuse_conv_bias)
def _is_added_bias(conv: Operation, add: Operation) -> bool:
    """The pass negates a subtracted constant in place, for its other users too."""
    return add.op_type == "add" and _folds_into_weights(conv, add)


@_only_if(fuse_conv_bias, "_try_to_transform_transpose_pattern")
def _has_constant_weights(op: Operation, block: Block) -> bool:
    """The pass reads the weight's value without asking whether it has one."""
    return op.op_type in ("conv", "conv_transpose") and _folds_into_weights(op, op)


@_only_if(use_reflection_padding, "_match_pattern")
def _concatenation_is_padding(concat: Operation, block: Block) -> bool:
    """The pass fails on integers, on computed bounds, and on a slice that has another user."""
    return False


@_only_if(fuse_reduce_mean)
def _is_mean(total: Operation, block: Block) -> bool:
    """The pass accepts any divisor within 0.01 of the count, and any factor within 1e-6 of its reciprocal."""
    users = total.outputs[0].child_ops
    if len(users) != 1 or users[0].op_type not in ("mul", "real_div") or total.axes is None:
        return False
    count, operand = math.prod(total.x.shape[axis] for axis in total.axes.val), _other_operand(users[0], total).val
    if is_symbolic(count) or operand is None or not _keeps_type(total, users[0]):
        return False
    return np.allclose(operand, 1 / count if users[0].op_type == "mul" else count, rtol=1e-6, atol=0)


@_only_if(fuse_leaky_relu)
def _is_leaky_relu(mul: Operation, block: Block) -> bool:
    """The pass also matches integers, which `leaky_relu` does not take."""
    return types.is_float(mul.x.dtype) and 0 in (mul.x.rank, mul.y.rank)


@_only_if(rank0_expand_dims_swap)
def _has_one_user(op: Operation, block: Block) -> bool:
    """The pass cannot rebuild another user that takes a list, such as the `concat` of a shape."""
    return len(op.outputs[0].child_ops) == 1


@_only_if(cast_optimization, "_is_cast_ops_fusable")
def _middle_cast_changes_nothing(first: Operation, second: Operation) -> bool:
    """The pass takes float -> int -> bool for float -> bool, which differs at 0.5."""
    return not (types.is_float(first.x.dtype) and types.is_int(second.x.dtype) and second.dtype.val == "bool")


@block_context_manager
def _multiply_where_exact(self: divide_to_multiply, block: Block) -> None:
    """The pass multiplies by a rounded reciprocal, so that 41 / 41 is less than 1 and its floor is 0."""
    for op in list(block.operations):
        for inner in op.blocks:
            _multiply_where_exact(self, inner)
        if op.op_type != "real_div" or op.y.val is None or not types.is_float(op.x.dtype):
            continue
        mantissa, exponent = np.frexp(op.y.val)
        if np.all(np.abs(mantissa) == 0.5) and np.all(np.abs(exponent) < -np.finfo(np.float16).minexp):
            product = mb.mul(x=op.x, y=np.reciprocal(op.y.val), before_op=op)
            if block.try_replace_uses_of_var_after_op(anchor_op=op, old_var=op.outputs[0], new_var=product):
                block.remove_ops([op])


def _is_scalar(x: Var, wanted: float) -> bool:
    """The passes take any constant within 0.001 for the one in their pattern. Their own have five digits."""
    if not isinstance(x.val, np.ndarray | np.number) or x.val.size != 1:
        return False
    return math.isclose(x.val.item(), wanted, rel_tol=2**-11 if x.dtype == types.fp16 else 1e-5)


REPLACEMENTS += [
    (optimize_activation, "_check_var_scalar_value", _is_scalar),
    (optimize_tensor_operation, "_check_var_scalar_value", _is_scalar),
    (divide_to_multiply, "_divide_to_multiply_block", _multiply_where_exact),
    # The pass merges constants that are merely close.
    (const_deduplication, "DTYPE2ATOL", dict.fromkeys((types.fp16, types.fp32), 0.0)),
]
