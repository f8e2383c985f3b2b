"""Finds the arithmetic on positions, which fp16 rounds from 2,049 on."""

from collections.abc import Collection, Iterator

from coremltools.converters.mil.mil import Block, Operation, Var, types

_MOVES = {
    "cast", "concat", "expand_dims", "gather", "identity", "reshape", "reverse", "select", "slice_by_index",
    "slice_by_size", "split", "squeeze", "stack", "tile", "transpose",
}  # fmt: skip
# Their results can be as large as the positions that go in.
_CARRIES = _MOVES | {
    "abs", "add", "ceil", "clip", "cumsum", "floor", "floor_div", "log", "maximum", "minimum", "mod", "mul", "pow",
    "real_div", "reduce_max", "reduce_min", "reduce_sum", "round", "sqrt", "sub",
}  # fmt: skip
# They need exact operands, and fp16 holds their results.
_ENDS = {
    "cos", "equal", "exp", "greater", "greater_equal", "less", "less_equal", "not_equal", "sigmoid", "sin", "softmax",
    "tanh",
}  # fmt: skip
_BIASES = {"add", "maximum", "select", "sub"}


def trace(block: Block, seeds: Collection[Var] = ()) -> tuple[set[Operation], set[Var]]:
    """The ops that must stay in fp32, and the values that must reach their users in it.

    Such a value is a float made from integers, or one of `seeds`. It stops being one where it meets the model's
    activations, except on the way into a softmax: ALiBi's biases are large, and only their differences count.
    """
    ops: set[Operation] = set()
    exact = set(seeds)
    for op in block.operations:
        for inner in op.blocks:
            inner_ops, _ = trace(inner, exact)
            ops |= inner_ops
        operands = [var for var in _floats(op) if var in exact or (var.val is None and not var.is_descendant_of_const)]
        held = [var in exact for var in operands]
        is_outer_product = op.op_type == "matmul" and op.x.shape[-1] == 1 and not op.transpose_x.val
        carries = op.op_type in _CARRIES or is_outer_product
        if (
            _makes_positions(op)
            or (any(held) and all(held) and (carries or op.op_type in _ENDS))
            or (any(held) and op.op_type in _BIASES and _reaches_softmax(op))
        ):
            ops.add(op)
            if op.op_type not in _ENDS:
                exact.update(var for var in op.outputs if var.dtype == types.fp32)
    return ops, exact


def _floats(op: Operation) -> Iterator[Var]:
    return (var for var in op.get_flattened_inputs() if var.is_tensor_or_scalar_of(dtype="fp32"))


def _makes_positions(op: Operation) -> bool:
    return op.op_type == "range_1d" or (op.op_type == "cast" and op.x.dtype == types.int32)


def _reaches_softmax(op: Operation, within: int = 8) -> bool:
    if op.op_type == "softmax":
        return True
    passes_on = op.op_type in _MOVES | _BIASES or (op.op_type == "mul" and op.y.val is not None)
    users = (user for var in op.outputs for user in var.child_ops)
    return passes_on and within > 0 and any(_reaches_softmax(user, within - 1) for user in users)
