"""Fills in the model description that an app sees: its inputs, states, outputs and metadata."""

from typing import Any

import coremltools as ct
import torch
from coremltools.proto import FeatureTypes_pb2, MIL_pb2

from convert_cli import coremltools_internals, tasks
from convert_cli.assemble.stitch import Stitched
from convert_cli.export.pipeline import Plan
from convert_cli.package.metadata import Metadata

_ARRAY = FeatureTypes_pb2.ArrayFeatureType
_DATA_TYPES = {MIL_pb2.INT32: _ARRAY.INT32, MIL_pb2.FLOAT16: _ARRAY.FLOAT16, MIL_pb2.FLOAT32: _ARRAY.FLOAT32}


def describe_function(description: Any, stitched: Stitched, plan: Plan) -> None:
    """Fills in `description`, which is either the model's or that of one of its functions."""
    for formal in stitched.function.inputs:
        if formal.type.HasField("stateType"):
            _fill(description.state.add(name=formal.name).type.stateType.arrayType, formal.type.stateType.wrappedType)
            continue
        declared = plan.declared.get(formal.name)
        sizes = declared.shape if declared else stitched.inputs[formal.name].meta["val"].shape
        ranges = [_range(size, plan) for size in sizes]
        array = description.input.add(name=formal.name).type.multiArrayType
        _fill(array, formal.type, ranges)
        if array.HasField("shapeRange") and (lengths := next(iter(plan.declared.values())).lengths):
            _enumerate(array, sizes, lengths)
    types = {result.name: result.type for op in stitched.block.operations for result in op.outputs}
    for name in stitched.block.outputs:
        _fill(description.output.add(name=name).type.multiArrayType, types[name])


def describe_model(spec: Any, metadata: Metadata) -> None:
    source = f"torch=={torch.__version__}"
    about, credits = spec.description.metadata, metadata.credits
    summary = f". {credits.summary}" * bool(credits.summary)
    about.shortDescription = f"{metadata.model} ({tasks.of(metadata.settings)}){summary}"
    about.license, about.author, about.versionString = credits.licence_name, credits.author, metadata.revision or ""
    about.userDefined.update(
        metadata.entries()
        | {"com.github.apple.coremltools.version": ct.__version__, "com.github.apple.coremltools.source": source}
    )
    build = {"coremltools-version": ct.__version__, "coremltools-component-torch": str(torch.__version__)}
    coremltools_internals.set_build_info(spec, build)


def _range(size: Any, plan: Plan) -> tuple[int, int]:
    """The least and greatest value of a size. Between packages, a size is a formula of the app's input sizes."""
    if not isinstance(size, torch.SymInt):
        return (size, size) if isinstance(size, int) else size
    most = {
        traced.node.expr: declared[1]
        for name, node in plan.inputs.items()
        for traced, declared in zip(node.meta["val"].shape, plan.declared[name].shape, strict=True)
        if isinstance(traced, torch.SymInt) and isinstance(declared, tuple)
    }
    formula = size.node.expr
    # The number of positions that a sliding layer reads has a symbol of its own, which never passes the largest size.
    greatest = {symbol: most.get(symbol, max(most.values())) for symbol in formula.free_symbols}
    return int(formula.subs(dict.fromkeys(greatest, 1))), int(formula.subs(greatest))


def _enumerate(array: Any, sizes: Any, lengths: tuple[int, ...]) -> None:
    """Core ML does not mix enumerated shapes with ranges, so what passes between packages is enumerated too."""

    def at(size: Any, length: int) -> int:
        if isinstance(size, torch.SymInt):
            return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, length)))
        return size if isinstance(size, int) else length

    for length in lengths:
        array.enumeratedShapes.shapes.add(shape=[at(size, length) for size in sizes])
    array.shape[:] = array.enumeratedShapes.shapes[0].shape


def _fill(array: Any, kind: Any, ranges: list[tuple[int, int]] | None = None) -> None:
    """As in coremltools, a flexible input defaults to its least size, and a flexible output declares no shape."""
    array.dataType = _DATA_TYPES[kind.tensorType.dataType]
    sizes = [dimension.constant.size for dimension in kind.tensorType.dimensions]
    if all(sizes):
        array.shape.extend(sizes)
        return
    for least, most in ranges or ():
        array.shape.append(least)
        array.shapeRange.sizeRanges.add(lowerBound=least, upperBound=most)
