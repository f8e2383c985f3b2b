"""Estimates the peak memory of a function's intermediate results, at its largest inputs."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from convert_cli.package.features import Feature, Signature
from convert_cli.package.program import Function, Op, Value
from convert_cli.package.value_types import ELEMENTS
from convert_cli.simulator.shapes import ShapeTracer

Shape = tuple[int, ...]

# The results of these ops share their operand's memory.
_VIEWS = {"identity", "reshape", "expand_dims", "squeeze", "read_state"}
# These can write over an operand of their own size that nothing reads later.
_IN_PLACE = {
    "abs", "add", "cast", "clip", "exp", "gelu", "maximum", "minimum", "mul", "real_div", "relu", "rsqrt", "select",
    "sigmoid", "silu", "slice_update", "softmax", "square", "sub", "tanh",
}  # fmt: skip


@dataclass(frozen=True)
class Activations:
    # The peak counts the inputs, and not the states or the outputs.
    peak_bytes: int
    # The peak before the output head, which --last-logits does not change.
    layers_peak_bytes: int
    output_bytes: int
    # How many positions the largest output covers.
    output_rows: int


@dataclass(eq=False, slots=True)
class _Buffer:
    bytes: int
    first: int
    last: int


def activations(function: Function, signature: Signature, caches: Collection[str] = ()) -> Activations:
    """Ops run in the program's order, and a result is freed after its last use. A loop's body is not counted.

    `caches` names the inputs and outputs that stand in for states.
    """
    body = function.body
    outputs = tuple(value for value in body.outputs if value.name not in caches)
    ops = [(op, op.uses()) for op in body.ops if not op.is_constexpr]
    shapes = _Shapes(function, signature)
    last_use = {value: step for step, (_, used) in enumerate(ops) for value in used}
    last_use |= dict.fromkeys(body.outputs, len(ops))
    # The app holds the inputs throughout.
    held = [value for value in body.inputs if value.type.kind == "state" or value.name in caches]
    buffers = {value: _Buffer(0 if value in held else shapes.bytes(value), 0, len(ops)) for value in body.inputs}
    states = {buffers[value] for value in held}
    changes = [0] * (len(ops) + 2)
    for step, (op, used) in enumerate(ops):
        source = buffers.get(next(iter(op.inputs.get("x") or op.inputs.get("input") or ()), None))  # type: ignore[arg-type]
        for value in op.outputs:
            size, buffer = shapes.bytes(value), None
            if op.type in _VIEWS or (op.type == "slice_update" and source in states):
                buffer = source
            elif op.type in _IN_PLACE:
                buffer = next((b for b in map(buffers.get, used) if b and b.last == step and b.bytes == size), None)
            buffer = buffers[value] = buffer or _Buffer(size, step, step)
            buffer.last = max(buffer.last, last_use.get(value, step))
        if op.type == "scaled_dot_product_attention":
            changes[step] += (scores := _score_bytes(op, shapes))
            changes[step + 1] -= scores
    for buffer in set(buffers.values()) - {buffers.get(value) for value in outputs}:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    live, head = list(itertools.accumulate(changes)), _head(outputs)
    layers_end = next((step for step, (op, _) in enumerate(ops) if op in head), len(ops))
    rows = math.prod(shapes.of(max(outputs, key=shapes.bytes))[:-1]) if outputs else 1
    return Activations(max(live), max(live[:layers_end], default=0), sum(map(shapes.bytes, outputs)), rows)


def _head(outputs: tuple[Value, ...]) -> set[Op]:
    """The ops from the last products to the outputs."""
    head: set[Op] = set()
    pending = list(outputs)
    while pending:
        op = pending.pop().producer
        if op and op not in head and op.outputs[0].type.dtype.startswith("fp"):
            head.add(op)
            pending += [] if op.type in ("conv", "linear", "matmul") else op.uses()
    return head


def _score_bytes(attention: Op, shapes: "_Shapes") -> int:
    """The size of all attention scores, since nothing says that Core ML avoids holding them at once."""
    query, key = (attention.inputs[name][0] for name in ("query", "key"))
    return math.prod(shapes.of(query)[:-1]) * shapes.of(key)[-2] * ELEMENTS[query.type.dtype].bits // 8


class _Shapes:
    """A size that cannot be traced, as after a loop, is taken to be the first input's longest: the token count."""

    def __init__(self, function: Function, signature: Signature) -> None:
        largest = {name: _largest(feature) for name, feature in signature.inputs.items()}
        if (mask := signature.mask) and signature.tokens:
            # The mask's spare column is for a caller that skips cache position 0, and adds nothing to a whole prompt.
            largest[mask] = (*largest[mask][:-1], largest[signature.tokens][-1])
        self._tokens = max(next(iter(largest.values()), ()), default=1)
        self._traced: Mapping[Value, Shape] = {}
        if any(feature.is_flexible for feature in signature.inputs.values()):
            self._traced = ShapeTracer(function).shapes(largest)

    def of(self, value: Value) -> Shape:
        declared = value.type.shape
        if None not in declared:
            return declared  # type: ignore[return-value]
        return self._traced.get(value) or tuple(self._tokens if size is None else size for size in declared)

    def bytes(self, value: Value) -> int:
        return math.prod(self.of(value)) * ELEMENTS[value.type.dtype].bits // 8


def _largest(feature: Feature) -> Shape:
    if feature.choices:
        return max(feature.choices, key=math.prod)
    return tuple(most or least for least, most in feature.ranges)
