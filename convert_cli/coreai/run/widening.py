"""Makes a stage take its sums in fp32, as a GPU does.

The runtime for Linux adds in fp16, so that 4,096 ones come to 2,048, and it multiplies matrices 300 times more slowly
in fp16. Only the ops that add many numbers are changed. Each still takes and gives fp16, so every value of the program
is rounded, and overflows, as it was saved.
"""

from collections.abc import Mapping

import numpy as np

from convert_cli.coreai import values
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.program import Program, callee, composite_name, producer
from convert_cli.coreai.run import stages
from convert_cli.coreai.values import DTYPES, Op, Value, cast, element, tensor_type

_SUMS = ("batch_matmul", "conv2d", "reduce_mean", "reduce_sum", "scan", "softmax")


def widen(program: Program, decoded: Mapping[Value, np.ndarray]) -> None:
    """`decoded` holds the compressed weights. They and the others are laid out once, here, not in each call."""

    def array(weight: Value) -> np.ndarray:
        if weight in decoded:
            return decoded[weight]
        if (op := producer(weight)).name not in stages.LAYOUT_OPS:
            return program.stored(weight).view(DTYPES[element(weight)]).reshape(weight.type.shape)
        if op.name == "coreai.cast":
            return array(op.operands[0]).astype(DTYPES[element(weight)])
        return array(op.operands[0]).transpose(np.array(producer(op.operands[1]).attributes["value"]))

    for op in [op for graph in program.graphs.values() for op in values.walk(graph.operation)]:
        if stages.is_fixed(op) or not op.results:
            continue
        is_sum = op.name.endswith(_SUMS) and element(op.result) == "f16"
        with ir.InsertionPoint(op):
            if (
                (called := callee(op))
                and composite_name(program.graphs[called]) == "gather_mm"
                and stages.root(op.operands[1])
            ):
                op.result.replace_all_uses_with(_by_expert(op.operands[0], array(op.operands[1]), op.operands[2]))
                op.erase()
                continue
            for position, operand in enumerate(op.operands):
                is_widened = is_sum and element(operand) == "f16"
                if stages.root(operand):
                    op.operands[position] = _constant(array(operand), "f32" if is_widened else element(operand))
                elif is_widened:
                    op.operands[position] = cast(operand, "f32")
        if is_sum:
            _round_result(op)
    stages.prune(program)


def _constant(array: np.ndarray, kind: str) -> Value:
    return values.resource("widened", tensor_type(array.shape, kind), np.ascontiguousarray(array, DTYPES[kind]))


def _round_result(op: Op) -> None:
    op.result.set_type(tensor_type(op.result.type.shape, "f32"))
    with ir.InsertionPoint.after(op):
        rounded = cast(op.result, "f16")
    op.result.replace_all_uses_except(rounded, rounded.owner.operation)


def _by_expert(rows: Value, matrices: np.ndarray, chosen: Value) -> Value:
    """Multiplies each expert's rows at once. The body of `gather_mm` would copy a matrix for every row."""
    count, (experts, _, width) = values.size(rows, 0), matrices.shape
    # Each expert also gets a last row whose result is dropped, because the runtime takes no empty tensor.
    x = cast(ops.shrink_dims(rows, [1]), "f32")
    x = ops.concat(0, [x, np.zeros((1, matrices.shape[1]), np.float32)])
    chosen = ops.concat(0, [cast(chosen, "si32"), [-1]])
    is_last, places, products = ops.broadcasting_equal(chosen, -1), [], []
    for expert in range(experts):
        places.append(cast(ops.non_zero(ops.broadcasting_or(ops.broadcasting_equal(chosen, expert), is_last)), "si32"))
        products.append(ops.broadcasting_batch_matmul(ops.gather_nd(x, places[-1]), _constant(matrices[expert], "f32")))
    order = values.part(cast(ops.argsort(ops.concat(0, places), 0, False, True), "si32"), [0, 0], [count, 1], [None, 1])
    return cast(values.reshape(ops.gather_nd(ops.concat(0, products), order), [count, 1, width]), element(rows))
