"""The model description that an app sees: inputs, states, the output and the metadata."""

from types import SimpleNamespace
from typing import Any

import coremltools as ct
import torch
from coremltools.proto import FeatureTypes_pb2, MIL_pb2

from convert_cli.package.metadata import Metadata

_ARRAY = FeatureTypes_pb2.ArrayFeatureType
_DATA_TYPES = {MIL_pb2.INT32: _ARRAY.INT32, MIL_pb2.FLOAT16: _ARRAY.FLOAT16, MIL_pb2.FLOAT32: _ARRAY.FLOAT32}


def describe(spec: Any, metadata: Metadata) -> None:
    description, function = spec.description, spec.mlProgram.functions["main"]
    most = metadata.settings.tokens
    # The largest value of each flexible size. swift-transformers' mask is one wider than the tokens seen.
    limits = {"inputIds": (1, most), "causalMask": (1, 1, most, most + 1)}
    for formal in function.inputs:
        if formal.type.HasField("stateType"):
            array = description.state.add(name=formal.name).type.stateType.arrayType
            _fill(array, formal.type.stateType.wrappedType)
        else:
            _fill(description.input.add(name=formal.name).type.multiArrayType, formal.type, limits.get(formal.name))
    block = function.block_specializations[function.opset]
    for result in (result for op in block.operations for result in op.outputs if result.name in block.outputs):
        _fill(description.output.add(name=result.name).type.multiArrayType, result.type)

    source = f"torch=={torch.__version__}"
    description.metadata.shortDescription = f"{metadata.model}, {metadata.settings.variant}, {most} tokens"
    description.metadata.userDefined.update(
        metadata.entries()
        | {"com.github.apple.coremltools.version": ct.__version__, "com.github.apple.coremltools.source": source}
    )
    build = {"coremltools-version": ct.__version__, "coremltools-component-torch": str(torch.__version__)}
    ct.models.MLModel._set_build_info_mil_attributes(SimpleNamespace(_spec=spec), build)


def _fill(array: Any, kind: Any, limits: tuple[int, ...] | None = None) -> None:
    """As in coremltools, a flexible input defaults to its least size, and a flexible output declares no shape."""
    array.dataType = _DATA_TYPES[kind.tensorType.dataType]
    sizes = [dimension.constant.size for dimension in kind.tensorType.dimensions]
    if all(sizes):
        array.shape.extend(sizes)
    elif limits:
        for size, most in zip(sizes, limits, strict=True):
            array.shape.append(size or 1)
            array.shapeRange.sizeRanges.add(lowerBound=size or 1, upperBound=size or most)
