"""Optimises a section's MIL with those of coremltools' default passes that it needs.

The others fuse patterns that the lowerings already emit whole (linear with bias, gelu, silu, layer_norm), serve images,
quantised activations and loops, or work on the weights' values. `add_int16_cast` only helps a gather onto the Neural
Engine.
"""

from collections.abc import Collection, Iterable

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Operation, Program, Var, types

from convert_cli import coremltools_internals
from convert_cli.coremltools_internals import PASS_REGISTRY, ScopeSource
from convert_cli.lower import weight_placeholders
from coreml_patches import device_patterns
from coreml_patches.half.casts import narrow

_TIDY = (
    "torch::torch_tensor_assign_to_core",
    "common::lower_complex_dialect_ops",
    "common::guard_negative_gather_indices",
    "common::const_elimination",
    "common::remove_symbolic_reshape",
    "common::noop_elimination",
    "common::dead_code_elimination",
    "common::merge_consecutive_reshapes",
    "common::merge_consecutive_transposes",
    "common::fuse_transpose_matmul",
    "common::remove_redundant_ops",
    "common::dead_code_elimination",
)
_FINISH = (
    "common::const_elimination",
    "common::cast_optimization",
    device_patterns.PASS,
    "common::dead_code_elimination",
    "common::dedup_op_and_var_names",
)
# A larger result, such as the causal mask of a long fixed-length package, is computed on the device.
_LARGEST_FOLDED = 1 << 16


def origin(op: Operation) -> int | None:
    """The number, within its section, of the node that the op was lowered from."""
    scope = op.scopes.get(ScopeSource.EXIR_STACK_TRACE)
    return int(scope[0]) if scope else None


def optimise(
    program: Program, half: bool, exact_inputs: Collection[Var], fp32_nodes: Collection[int], rounded: Collection[int]
) -> None:
    """The outputs whose numbers are in `rounded` become fp16 even if they are made from integers."""
    function = program.functions["main"]

    def narrows(op: Operation) -> bool:
        # A loop is a scan, whose state would gather a rounding error from every token.
        return op.enclosing_block is function and origin(op) not in fp32_nodes

    _run(program, _TIDY)
    if half:
        exact = narrow(program, exact_inputs, narrows)
        exact -= {function.outputs[number] for number in rounded}
        exact |= {var for op in function.operations if origin(op) in fp32_nodes for var in op.outputs}
        weight_placeholders.absorb_casts(function)
        with function:
            casts = [var.dtype == types.fp32 and var not in exact for var in function.outputs]
            pairs = zip(function.outputs, casts, strict=True)
            function.set_outputs([mb.cast(x=var, dtype="fp16") if cast else var for var, cast in pairs])
    _run(program, _FINISH)
    coremltools_internals.check_program(program)


def finish_copy(program: Program) -> None:
    _run(program, ("common::dead_code_elimination", "common::dedup_op_and_var_names"))


def _run(program: Program, names: Iterable[str]) -> None:
    # Each pass is a fresh instance, because the registry's own are shared with other users of coremltools in this
    # process.
    for name in names:
        step = type(PASS_REGISTRY[name])()
        if name == "common::const_elimination":
            step.skip_const_by_size = _LARGEST_FOLDED
        step(program)
