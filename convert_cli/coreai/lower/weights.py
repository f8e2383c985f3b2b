"""Puts the constants of the weights into a program, and gives the bytes that their blobs are to hold."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convert_cli.compress.compressed_tensor import CompressedTensor
from convert_cli.coreai.bytecode import Content
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.lower.section import FLOATS
from convert_cli.coreai.program import WEIGHT
from convert_cli.coreai.values import Value, element, resource, tensor_type
from convert_cli.source import deferred

_PIECE_BYTES = 1 << 22


class WeightConstants:
    def __init__(self) -> None:
        self.contents: dict[str, Content] = {}

    def plain(self, path: str, tensor: torch.Tensor, like: Value) -> Value:
        dtype = FLOATS[element(like)]
        return self._add(like.type, Content(tensor.numel() * dtype.itemsize, _pieces(path, tensor, dtype)))

    def compressed(self, tensor: CompressedTensor) -> Value:
        """Core AI lays out and packs codes, scales and palettes as Core ML does, so their files go in as they are."""
        layout = tensor.layout
        floats = next(name for name, dtype in FLOATS.items() if dtype == layout.dtype)
        stored = {}
        for operand, (bits, shape) in layout.operands.items():
            kind = tensor_type(shape, f"{'u' if layout.is_palette else 's'}i{bits}" if bits else floats)
            stored[operand] = self._add(
                kind, Content(tensor.files[operand].stat().st_size, _read(tensor.files[operand]))
            )
        if layout.is_palette:
            return ops.lut_to_dense(stored["codes"], stored["palettes"], np.int16(0))
        codes, scales = stored["codes"], stored["scales"]
        offsets = stored["offsets"] if "offsets" in stored else _zeros(scales.type.shape, element(codes))
        return ops.blockwise_shift_scale(codes, scales, offsets, _zeros(scales.type.shape, floats))

    def _add(self, kind: Any, content: Content) -> Value:
        self.contents[name := f"{WEIGHT}{len(self.contents)}"] = content
        # Until the file is written a blob holds its own name, because Apple's writer merges blobs that are equal.
        return resource(name, kind, name.encode())


def _zeros(shape: list[int], kind: str) -> Value:
    zero = "0.0" if kind in FLOATS else "0"
    return ops.ConstantOp(value=ir.Attribute.parse(f"dense<{zero}> : {tensor_type(shape, kind)}")).result


def _pieces(path: str, tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[Any]:
    for piece in deferred.pieces(tensor, dtype):
        deferred.check_storable(path, tensor, piece)
        yield piece.contiguous().numpy().data


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
