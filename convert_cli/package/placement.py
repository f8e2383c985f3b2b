"""Lists the ops of a saved package that are reported not to run on the Neural Engine.

Each rule names its source, and docs/iphone.md links them. CoreML-LLM is john-rocky/CoreML-LLM.
"""

from convert_cli.interface import LONGEST_AXIS
from convert_cli.package.program import Op, Value
from convert_cli.package.reader import Package

CPU, GPU, NEURAL_ENGINE = "cpu-only", "cpu-and-gpu", "cpu-and-ne"

_BY_KIND = {
    # pytorch/executorch#16057.
    "scaled_dot_product_attention": "fused attention",
    # onnxsim/onnxsim#1399.
    "select": "selections",
    # CoreML-LLM, docs/QWEN35_NEXT_SESSION.md.
    "cumsum": "running sums",
}


def suits_neural_engine(package: Package) -> bool:
    inputs = (feature for signature in package.signatures.values() for feature in signature.inputs.values())
    ops = (op for function in package.functions.values() for op in function.body.walk())
    return not any(feature.is_flexible for feature in inputs) and not any(map(obstacle, ops))


def obstacle(op: Op) -> str | None:
    """The first reason why the op would not run on the Neural Engine, if any is known."""
    if op.is_constexpr:
        return None
    # Other operands, such as axes and the bounds of a slice, are integers wherever the op runs.
    data = [*op.outputs, *(value for name in ("x", "y", "values") for value in op.inputs.get(name, ()))]
    types = {value.type.dtype for value in data}
    # coremltools' guide, "Typed Execution".
    if "fp32" in types:
        return "fp32"
    # CoreML-LLM, docs/BENCHMARKING.md.
    if op.type.startswith(("gather", "scatter")):
        return "lookups"
    # CoreML-LLM, docs/ARCHITECTURE.md. Quantised activations are not integer arithmetic.
    if types & {"bool", "int32", "int16", "uint16"}:
        return "integers"
    # CoreML-LLM, docs/QWEN35_NEXT_SESSION.md.
    if op.type == "matmul" and len(op.outputs[0].type.shape) == 5:
        return "products of rank 5"
    # ANEMLL, anemll/models/llama_model.py.
    if any(size and size > LONGEST_AXIS for value in data for size in value.type.shape):
        return f"an axis past {LONGEST_AXIS:,}"
    # coremltools' guide, "Performance" under quantization.
    if any(map(_has_blocks, op.uses())):
        return "weights scaled by block"
    return _BY_KIND.get(op.type)


def _has_blocks(weight: Value) -> bool:
    op = weight.producer
    if op is None or op.type != "constexpr_blockwise_shift_scale":
        return False
    return sum(size != 1 for size in op.inputs["scale"][0].type.shape[-4 if len(weight.type.shape) == 4 else -2 :]) > 1
