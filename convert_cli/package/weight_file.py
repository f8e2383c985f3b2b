"""Streams a package's weights from the checkpoint to its weight file, and points the program at them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from convert_cli.errors import ConversionError, InputError
from convert_cli.package.blob_writer import BlobWriter
from convert_cli.package.layout import WEIGHTS
from convert_cli.package.stitch import Stitched, Weight
from convert_cli.source import deferred

_NAMES = {torch.float16: "fp16", torch.float32: "fp32", torch.int32: "int32"}


class Packed(Protocol):
    """A compressed weight."""

    @property
    def bytes(self) -> int: ...

    def emit(self, op: Any, blobs: BlobWriter, ios: int) -> None:
        """Turns a `const` op into the one that decodes this weight."""


def stored_bytes(weight: Weight, packed: Mapping[str, Packed]) -> int:
    return packed[weight.path].bytes if weight.path in packed else weight.tensor.numel() * weight.stored_as.itemsize


def weight_ops(functions: Iterable[Stitched]) -> Iterator[tuple[Any, Weight]]:
    for function in functions:
        for op in function.block.operations:
            if op.type == "const" and op.outputs[0].name in function.weights:
                yield op, function.weights[op.outputs[0].name]


def write(
    package: Path, functions: Iterable[Stitched], packed: Mapping[str, Packed], ios: int, advance: Callable[[int], None]
) -> None:
    """A weight that several functions use is stored once."""
    (package / WEIGHTS).parent.mkdir(parents=True)
    offsets: dict[Any, int] = {}
    with BlobWriter(package / WEIGHTS) as blobs:
        for op, weight in weight_ops(functions):
            if weight.path in packed:
                packed[weight.path].emit(op, blobs, ios)
                advance(0 if weight.key in offsets else packed[weight.path].bytes)
                offsets[weight.key] = 0
                continue
            if weight.key not in offsets:
                offsets[weight.key] = blobs.write(_NAMES[weight.stored_as], _pieces(weight, advance))
            point_at_blob(op.attributes["val"], op.outputs[0].type, offsets[weight.key])


def point_at_blob(value: Any, kind: Any, offset: int) -> None:
    value.type.CopyFrom(kind)
    value.blobFileValue.fileName = f"@model_path/{WEIGHTS.parent.name}/{WEIGHTS.name}"
    value.blobFileValue.offset = offset


def _pieces(weight: Weight, advance: Callable[[int], None]) -> Iterator[np.ndarray]:
    for piece in deferred.pieces(weight.tensor, weight.stored_as):
        if weight.path and not all(extreme.isfinite() for extreme in piece.aminmax()):
            _refuse(weight)
        yield piece.numpy()
        advance(piece.nbytes)


def _refuse(weight: Weight) -> None:
    peak = torch.stack([piece.abs().max() for piece in deferred.pieces(weight.tensor)]).max()
    if not peak.isfinite():
        raise InputError(f"The weight {weight.path} holds {peak.item()}.", "The checkpoint is damaged.")
    raise ConversionError(
        f"The weight {weight.path} reaches {peak.item():g}, and fp16 ends at 65504.", "Use --precision fp32."
    )
