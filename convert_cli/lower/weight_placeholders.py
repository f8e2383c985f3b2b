"""A MIL op that has a weight's shape and no value, so that coremltools never holds the weights."""

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Operation, Var, types

from convert_cli.coremltools_internals import InputSpec, TensorInputType, register_op

OP_TYPE = "constexpr_placeholder"


# The prefix makes MIL accept it where a constant is required, and keeps the passes from folding it.
@register_op(opset_version=ct.target.iOS16)
class constexpr_placeholder(Operation):
    input_spec = InputSpec(
        number=TensorInputType(const=True, type_domain=types.int32),
        shape=TensorInputType(const=True, type_domain=types.int32),
        dtype=TensorInputType(const=True, type_domain=types.str),
    )

    def type_inference(self) -> type:
        return types.tensor(types.string_to_builtin(self.dtype.val), tuple(map(int, self.shape.val)))


def placeholder(number: int, shape: tuple[int, ...], dtype: str = "fp32") -> Var:
    return mb.constexpr_placeholder(number=number, shape=np.array(shape, np.int32), dtype=dtype)


def absorb_casts(function: Function) -> None:
    """Removes the casts of weights and constants to fp16, by storing them in fp16 instead."""
    with function:
        for op in list(function.operations):
            source = op.x.op if op.op_type == "cast" and op.dtype.val == "fp16" else None
            if source and source.op_type == OP_TYPE:
                stored = mb.constexpr_placeholder(number=source.number, shape=source.shape, dtype="fp16", before_op=op)
            elif source and source.op_type == "const":
                stored = mb.const(val=op.outputs[0].val, before_op=op)
            else:
                continue
            function.replace_uses_of_var_after_op(op, op.outputs[0], stored, force_replace=True)
