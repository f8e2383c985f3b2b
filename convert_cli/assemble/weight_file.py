"""Streams a package's weights from the checkpoint to its weight file, and points the program at them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from coremltools.proto import MIL_pb2

from convert_cli.assemble import conv_weights
from convert_cli.assemble.blob_writer import BlobWriter
from convert_cli.assemble.stitch import Lowered, PlannedWeight, Stitched
from convert_cli.coremltools_internals import helper
from convert_cli.package.filenames import WEIGHTS
from convert_cli.source import deferred

_NAMES = {torch.float16: "fp16", torch.float32: "fp32", torch.int32: "int32"}


class EncodedWeight(Protocol):
    """A weight that is stored in another form than the one in which it is used, such as a compressed one."""

    @property
    def bytes(self) -> int: ...

    def emit(self, op: Any, blobs: BlobWriter, ios: int) -> None:
        """Turns a `const` op into the one that decodes this weight."""


class Widened:
    """A matrix that some op of an fp16 package takes in fp32. It is stored in fp16, and cast as the package loads."""

    def __init__(self, weight: PlannedWeight) -> None:
        self._weight = PlannedWeight(weight.path, weight.tensor, torch.float16)
        self._offsets: dict[BlobWriter, int] = {}
        self.bytes = 2 * weight.tensor.numel()

    def emit(self, op: Any, blobs: BlobWriter, ios: int) -> None:
        if blobs not in self._offsets:
            self._offsets[blobs] = blobs.write("fp16", _pieces(self._weight, lambda written: None))
        # A tied matrix may serve other ops in fp16, and for those it stays a plain constant.
        is_wide = op.outputs[0].type.tensorType.dataType == MIL_pb2.FLOAT32
        stored = helper.create_valuetype_tensor(tuple(self._weight.tensor.shape), MIL_pb2.FLOAT16)
        point_at_blob(op.attributes["source_val" if is_wide else "val"], stored, self._offsets[blobs])
        if is_wide:
            op.type = "constexpr_cast"
            op.attributes["output_dtype"].CopyFrom(helper.create_scalar_value("fp32"))


def widened(functions: Iterable[Lowered]) -> dict[str, EncodedWeight]:
    """The matrices that some op takes in fp32, by path. A path that has several tensors is left out."""
    forms: dict[str, list[PlannedWeight]] = defaultdict(list)
    for weight in (weight for function in functions for section in function.weights for weight in section.values()):
        forms[weight.path].append(weight)
    return {
        path: Widened(uses[0])
        for path, uses in forms.items()
        if path and uses[0].tensor.dim() > 1 and any(use.stored_as is torch.float32 for use in uses)
        if len({use.key[1] for use in uses}) == 1
    }


def stored_bytes(weight: PlannedWeight, encoded: Mapping[str, EncodedWeight]) -> int:
    return encoded[weight.path].bytes if weight.path in encoded else weight.tensor.numel() * weight.stored_as.itemsize


def weight_ops(functions: Iterable[Stitched]) -> Iterator[tuple[Any, PlannedWeight]]:
    for function in functions:
        for op in function.block.operations:
            if op.type == "const" and op.outputs[0].name in function.weights:
                yield op, function.weights[op.outputs[0].name]


def write(
    package: Path,
    functions: Collection[Stitched],
    encoded: Mapping[str, EncodedWeight],
    ios: int,
    advance: Callable[[int], None],
) -> None:
    """Writes the package's weight file. A weight that several functions use is stored once."""
    (package / WEIGHTS).parent.mkdir(parents=True)
    offsets: dict[Any, int] = {}
    with BlobWriter(package / WEIGHTS) as blobs, ExitStack() as stack:
        for function in functions:
            stack.enter_context(conv_weights.as_matrices(function))
        for op, weight in weight_ops(functions):
            if weight.path in encoded:
                encoded[weight.path].emit(op, blobs, ios)
                advance(0 if weight.key in offsets else encoded[weight.path].bytes)
                offsets[weight.key] = 0
                continue
            if weight.key not in offsets:
                offsets[weight.key] = blobs.write(_NAMES[weight.stored_as], _pieces(weight, advance))
            point_at_blob(op.attributes["val"], op.outputs[0].type, offsets[weight.key])


def point_at_blob(value: Any, kind: Any, offset: int) -> None:
    value.type.CopyFrom(kind)
    value.blobFileValue.fileName = f"@model_path/{WEIGHTS.parent.name}/{WEIGHTS.name}"
    value.blobFileValue.offset = offset


def _pieces(weight: PlannedWeight, advance: Callable[[int], None]) -> Iterator[np.ndarray]:
    for piece in deferred.pieces(weight.tensor, weight.stored_as):
        if weight.path:
            deferred.check_storable(weight.path, weight.tensor, piece)
        yield piece.numpy()
        advance(piece.nbytes)
