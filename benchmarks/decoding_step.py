"""Counts the ops of one decoding step, and the bytes of cache and activations that it reads.

    python -m benchmarks.decoding_step LAYERS PACKAGE...

It takes stateful and static packages, and counts for token 64 and for the last of the context. Weights are left out,
since every package reads them once. A slice or a lookup reads what it returns, an update what it writes, and a reshape
nothing.
"""

import math
import sys
from pathlib import Path

from convert_cli import tasks
from convert_cli.package.bundle import Bundle
from convert_cli.package.value_types import ELEMENTS
from convert_cli.simulator.shapes import ShapeTracer

_FREE = {"expand_dims", "read_state", "reshape", "shape", "squeeze", "write_state"}


def _read_by(op):
    if op.type in ("gather", "slice_by_index", "slice_by_size"):
        return op.outputs
    return op.inputs["update"] if op.type == "slice_update" else () if op.type in _FREE else op.uses()


def count(bundle, earlier):
    """The ops and the bytes for one token after so many earlier ones."""
    call = tasks.of_text(bundle.metadata.settings).call("apple", [5], earlier, [0])
    function = bundle.whole.function(call.function)
    inputs = bundle.whole.signatures[function.name].inputs
    given = {name: call.feed[name].shape if name in call.feed else feature.shape for name, feature in inputs.items()}
    shapes = ShapeTracer(function).shapes(given)
    # A stateful package slices a layer's whole cache only to slice its positions from that, which reads them alone.
    ops = [op for op in function.body.ops if not op.is_constexpr]
    sliced = {op.inputs["x"][0] for op in ops if op.type == "slice_by_index" and None in op.outputs[0].type.shape}
    read = (value for op in ops if sliced.isdisjoint(op.outputs) for value in _read_by(op) if not value.is_constant)
    sizes = (math.prod(shapes.get(value, value.type.shape)) * ELEMENTS[value.type.dtype].bits // 8 for value in read)
    return len(ops), sum(sizes)


def main(layers, *paths):
    for path in map(Path, paths):
        bundle = Bundle.open(path)
        context = bundle.metadata.settings.tokens
        (ops, short), (_, full) = (count(bundle, earlier) for earlier in (min(64, context) - 1, context - 1))
        print(f"| {path.name} | {ops / int(layers):.0f} | {short / 1e6:,.1f} MB | {full / 1e6:,.1f} MB |")


if __name__ == "__main__":
    main(*sys.argv[1:])
