"""Lint rules for valid MIL that others report to crash, miscompute or fall back to the CPU on Apple's devices.

None was reproduced here, so each gives a warning that names its source.
"""

import itertools
from collections.abc import Callable, Iterator

from convert_cli.lint.rules import Finding
from convert_cli.package import filenames, manifest
from convert_cli.package.program import Function, Op
from convert_cli.package.reader import Package

_LARGEST_FUSED_HEAD = 256
_MOST_STATES = 2
_FUSED = "scaled_dot_product_attention"
_SLICES = ("slice_by_index", "slice_by_size")
_MOVES = ("cast", "expand_dims", "identity", "reshape", "squeeze", "transpose", *_SLICES)

# Yields the start of a sentence for each place that has the pattern.
_Finder = Callable[[Package, Function], Iterator[str]]
_RULES: list[tuple[str, str, _Finder]] = []


def findings(package: Package) -> Iterator[Finding]:
    # A folder is linted as one joined program, and Core ML sees its packages one by one.
    for part in map(Package.open, manifest.parts(package.path)) if filenames.is_split(package.path) else [package]:
        for function, (name, report, find) in itertools.product(map(part.function, part.signatures), _RULES):
            yield from (Finding("warning", name, f"{place}. {report}") for place in find(part, function))


def _rule(name: str, report: str, source: str) -> Callable[[_Finder], _Finder]:
    def register(find: _Finder) -> _Finder:
        _RULES.append((name, f"{report} ({source}).", find))
        return find

    return register


def _ops(function: Function, *kinds: str) -> Iterator[Op]:
    return (op for op in function.body.walk() if op.type in kinds)


def _is_static(package: Package) -> bool:
    """Whether it has the form that is meant for the Neural Engine."""
    return len(package.signatures) > 1 and not _has_ranges(package)


def _has_ranges(package: Package) -> bool:
    return any(feature.is_flexible and not feature.choices for feature in package.inputs.values())


def _state_slices(function: Function) -> Iterator[Op]:
    for op in _ops(function, *_SLICES):
        if (source := op.inputs["x"][0].producer) and source.type == "read_state":
            yield op


@_rule("large-heads", "Core ML's CPU back end has crashed on that", "kasper0406/stablehlo-coreml#89")
def _large_heads(package: Package, function: Function) -> Iterator[str]:
    for op in _ops(function, _FUSED):
        if (size := op.inputs["query"][0].type.shape[-1] or 0) > _LARGEST_FUSED_HEAD:
            yield f"{op} has heads of {size}"


@_rule("fused-attention", "The Neural Engine has miscomputed that on iOS 26", "pytorch/executorch#16057")
def _fused_attention(package: Package, function: Function) -> Iterator[str]:
    return (f"{op} is in a static package" for op in _ops(function, _FUSED) if _is_static(package))


@_rule("flexible-fill", "That has sent all that follows to the CPU", "apple/coremltools#2345")
def _flexible_fill(package: Package, function: Function) -> Iterator[str]:
    return (f"{op} has a flexible shape" for op in _ops(function, "fill_like") if None in op.outputs[0].type.shape)


@_rule("broadcast-select", "The Neural Engine has refused that", "onnxsim/onnxsim#1399")
def _broadcast_select(package: Package, function: Function) -> Iterator[str]:
    for op in _ops(function, "select"):
        # MIL cannot always tell that a flexible size equals a fixed one, so only sizes of 1 count as different.
        if len({tuple(size == 1 for size in value.type.shape) for value in op.uses()}) > 1:
            yield f"{op} has operands of different shapes"


@_rule("constant-base", "Core ML has computed that as a power of the exponent", "apple/coremltools#2742")
def _constant_base(package: Package, function: Function) -> Iterator[str]:
    for op in _ops(function, "pow"):
        if op.inputs["x"][0].is_constant and not op.inputs["y"][0].is_constant:
            yield f"{op} has a constant base"


@_rule("many-states", "With three, the CPU has given wrong results", "john-rocky/CoreML-LLM, MLSTATE_PATTERN.md")
def _many_states(package: Package, function: Function) -> Iterator[str]:
    if (count := len(package.signatures[function.name].states)) > _MOST_STATES:
        yield f"{package.path.name} has {count} states"


@_rule("bare-update", "Apple's own test of that is expected to fail", "coremltools, iOS18/test_states.py")
def _bare_update(package: Package, function: Function) -> Iterator[str]:
    for op in _ops(function, "slice_update"):
        if missing := sorted({"stride", "begin_mask", "end_mask", "squeeze_mask"} - op.inputs.keys()):
            yield f"{op} lacks {', '.join(missing)}"


@_rule("unread-write", "Apple's own test of that is expected to fail", "coremltools, test_torch_stateful_model.py")
def _unread_write(package: Package, function: Function) -> Iterator[str]:
    last_uses = {op.inputs["input"][0]: op for op in _ops(function, "read_state", "write_state")}
    for state, op in last_uses.items():
        if op.type == "write_state":
            yield f"The state {state.name} is written, and not read back"


@_rule("state-output", "An iPhone's compiler has crashed on that", "john-rocky/CoreML-LLM, E4B_MULTIMODAL_BUILD.md")
def _state_output(package: Package, function: Function) -> Iterator[str]:
    for output in function.body.outputs:
        op, is_sliced = output.producer, False
        while op and op.type in _MOVES:
            is_sliced |= op.type in _SLICES
            op = op.inputs["x"][0].producer
        if op and op.type == "read_state" and is_sliced:
            yield f"The output {output.name} is a slice of a state"


@_rule(
    "stateful-prefill",
    "An iPhone's Neural Engine has refused that for Gemma 4",
    "john-rocky/CoreML-LLM, SESSION_2026_04_26_STAGE3_PREFILL_BN.md",
)
def _stateful_prefill(package: Package, function: Function) -> Iterator[str]:
    """Others have shipped this form for Llama. Heads of two sizes are how a program shows that it is like Gemma 4."""
    sizes = {op.outputs[0].type.shape[-1] for op in _state_slices(function) if op.outputs[0].type.shape}
    if _is_static(package) and function.name == "prefill" and len(sizes) > 1:
        yield "The function prefill takes several tokens, and shares a state with heads of unequal sizes"


@_rule("gpu-palettes", "There they have been slower than fp16, and int4 faster", "FluidInference/mobius#81")
def _gpu_palettes(package: Package, function: Function) -> Iterator[str]:
    if _has_ranges(package) and any(_ops(function, "constexpr_lut_to_dense")):
        yield "The weights are palettes, and a flexible shape keeps the package on the GPU"
