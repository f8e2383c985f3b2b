"""Lets a matrix `[outputs, inputs]` be written as the kernel `[outputs, inputs, 1, 1]` of a convolution.

The bytes are the same, so whatever encodes a matrix need not know of kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from convert_cli.assemble.stitch import Stitched


@contextmanager
def as_matrices(function: Stitched) -> Iterator[None]:
    """Inside, the weights of 1x1 convolutions have rank 2. Afterwards they and all that decodes them have rank 4."""
    kernels = set()
    for op in function.block.operations:
        weight = function.weights.get(op.outputs[0].name) if op.outputs else None
        if weight and weight.tensor.dim() == 2 and op.outputs[0].type.tensorType.rank == 4:
            kernels.add(op.outputs[0].name)
            _set_shape(op.outputs[0].type, list(weight.tensor.shape))
    yield
    for op in reversed(function.block.operations) if kernels else ():
        if op.outputs and op.outputs[0].name in kernels:
            bindings = [binding for argument in op.inputs.values() for binding in argument.arguments]
            kernels.update(binding.name for binding in bindings)
            values = [*op.outputs, *op.attributes.values(), *(one.value for one in bindings if not one.name)]
            for kind in (value.type for value in values if value.type.tensorType.rank > 1):
                shape = [size.constant.size for size in kind.tensorType.dimensions]
                _set_shape(kind, [*shape[:2], 1, 1, *shape[2:]])


def _set_shape(kind: Any, shape: list[int]) -> None:
    del kind.tensorType.dimensions[:]
    kind.tensorType.rank = len(shape)
    for size in shape:
        kind.tensorType.dimensions.add().constant.size = size
