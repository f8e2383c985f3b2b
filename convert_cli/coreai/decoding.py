"""Decodes a bundle's compressed weights for the gate's reference. In the program Apple's runtime decodes them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from convert_cli.coreai.program import DECODERS, Program, blob_name
from convert_cli.coreai.values import DTYPES, Value, element
from convert_cli.package.saved import DecodedWeight
from convert_cli.source.deferred import PIECE_ELEMENTS


@dataclass(frozen=True)
class _Operand:
    """A stored array as a matrix. Several of the weight's rows may share one of its rows."""

    path: str
    offset: int
    element: str
    rows: int
    width: int

    def read(self, wanted: np.ndarray, of: int) -> torch.Tensor:
        """Its row for each of the `wanted` ones, which are consecutive, in a weight with `of` rows."""
        own = wanted // (of // self.rows)
        bits, count = int(self.element.lstrip("fsui")), (own[-1] + 1 - own[0]) * self.width
        first_byte, first_bit = divmod(int(own[0]) * self.width * bits, 8)
        data = np.fromfile(self.path, np.uint8, -(-(first_bit + count * bits) // 8), offset=self.offset + first_byte)
        if self.element in DTYPES:
            numbers: Any = data.view(DTYPES[self.element])
        else:
            digits = np.unpackbits(data, bitorder="little")[first_bit : first_bit + count * bits].reshape(-1, bits)
            numbers = sum(digits[:, place].astype(np.int16) << place for place in range(bits))
            numbers -= (digits[:, -1].astype(np.int16) << bits) * self.element.startswith("s")
        return torch.from_numpy(numbers.reshape(-1, self.width)[own - own[0]])


def decoded(program: Program) -> dict[str, DecodedWeight]:
    found = {}
    for op in (op for op in program.ops if op.name in DECODERS):
        shape, is_palette = tuple(op.result.type.shape), op.name.endswith("lut_to_dense")
        operands = [_operand(program, value, len(shape) - 1) for value in op.operands if blob_name(value)]
        dtype = torch.float16 if element(op.result) == "f16" else torch.float32
        found[program.names[op.result]] = DecodedWeight(shape, dtype, partial(_pieces, is_palette, *operands))
    return found


def _operand(program: Program, value: Value, outer: int) -> _Operand:
    assert program.file
    blob = program.file.blobs[str(blob_name(value))]
    rows, width = math.prod(value.type.shape[:outer]), math.prod(value.type.shape[outer:])
    return _Operand(str(program.file.path), blob.offset, element(value), rows, width)


def _pieces(is_palette: bool, codes: _Operand, *others: _Operand) -> Iterator[torch.Tensor]:
    step = max(1, PIECE_ELEMENTS // codes.width)
    for start in range(0, codes.rows, step):
        rows = np.arange(start, min(start + step, codes.rows))
        numbers, table, *offsets = (operand.read(rows, codes.rows) for operand in (codes, *others))
        if is_palette:
            yield table.gather(1, numbers.long())
        else:
            blocks = numbers.view(*table.shape, -1) - sum(offset[..., None] for offset in offsets)
            yield (blocks * table.float()[..., None]).flatten(1)
