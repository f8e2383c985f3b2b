"""Turns each 1x1 convolution into the `linear` that it equals, for the simulator alone.

A `linear` reads its weight a piece at a time, is shared by a batch of calls, and in the head runs on the wanted tokens
only. A package for the Neural Engine has convolutions in its place.
"""

import dataclasses
from typing import Any

import numpy as np

from convert_cli.package.program import Function, Op, Value
from convert_cli.package.reader import Package
from convert_cli.package.value_types import ValueType

_TO_ROWS, _TO_CHANNELS = (0, 2, 3, 1), (0, 3, 1, 2)


def as_linear(package: Package) -> Package:
    return dataclasses.replace(package, functions={name: _rewritten(one) for name, one in package.functions.items()})


def _is_pointwise(op: Op) -> bool:
    if op.type != "conv" or not op.inputs["weight"][0].is_constant:
        return False
    x, weight, result = (value.type.shape for value in (*op.inputs["x"], *op.inputs["weight"], *op.outputs))
    steps = (op.inputs[name][0].data for name in ("strides", "groups") if name in op.inputs)
    is_plain = weight[1:] == (x[1], 1, 1) and all(np.all(step == 1) for step in steps)
    return is_plain and None not in x and x[::2] == (1, 1) and result[2:] == x[2:]


def _rewritten(function: Function) -> Function:
    if not any(map(_is_pointwise, function.body.ops)):
        return function
    ops: list[Op] = []
    rows: dict[Value, Value] = {}
    # The result of the `linear` for each convolution's result, and for each value that holds it in the same order.
    products: dict[Value, Value] = {}
    in_order: dict[Value, Value] = {}

    def add(kind: str, x: Value, shape: tuple[Any, ...], name: str = "", **operands: tuple[Value, ...]) -> Value:
        ops.append(op := Op(kind, {"x": (x,), **operands}, ()))
        op.outputs = (Value(name, ValueType(x.type.dtype, shape), producer=op),)
        return op.outputs[0]

    for op in function.body.ops:
        (x, *_), (result, *_) = op.inputs.get("x", (None,)), op.outputs or (None,)
        if x and result and _is_pointwise(op):
            (_, width, _, count), outputs = x.type.shape, result.type.shape[1]
            if x not in rows:
                moved = add("transpose", x, (1, 1, count, width), perm=_integers(_TO_ROWS))
                rows[x] = add("squeeze", moved, (1, count, width), axes=_integers([0]))
            operands = {name: op.inputs[name] for name in ("weight", "bias") if name in op.inputs}
            products[result] = product = add("linear", rows[x], (1, count, outputs), f"{result.name}_rows", **operands)
            in_order |= {result: product} if count == 1 else {}
            wider = add("expand_dims", product, (1, 1, count, outputs), axes=_integers([0]))
            ops.append(Op("transpose", {"x": (wider,), "perm": _integers(_TO_CHANNELS)}, op.outputs))
        elif x in in_order and result and op.type == "reshape" and result.type == in_order[x].type:
            ops.append(Op("identity", {"x": (in_order[x],)}, op.outputs))
        else:
            if x in products and result and op.type == "transpose" and np.all(op.inputs["perm"][0].data == _TO_ROWS):
                in_order[result] = products[x]
            ops.append(op)
    return dataclasses.replace(function, body=dataclasses.replace(function.body, ops=_needed(ops, function)))


def _integers(values: Any) -> tuple[Value]:
    return (Value("", ValueType("int32", (len(values),)), np.array(values, np.int32)),)


def _needed(ops: list[Op], function: Function) -> tuple[Op, ...]:
    """Drops the layout changes that nothing reads any longer, which would keep the head from being found."""
    used, kept = set(function.body.outputs), []
    for op in reversed(ops):
        if op.type not in ("expand_dims", "transpose") or op.outputs[0] in used:
            used.update(op.uses())
            kept.append(op)
    return tuple(reversed(kept))
