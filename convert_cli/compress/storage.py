"""The layout of a compressed tensor: which weights share a scale or a palette, and how many bytes that takes."""

import math
from dataclasses import dataclass

import torch

from convert_cli.compress.options import CODE_BITS

# This many weights of a row share a scale, and this many rows share a palette.
_BLOCK, _GROUP = 32, 16
# The blocks among which the budget chooses for each int4 matrix, and the groups for each lut4 one. Apple recommends at
# most 32 rows to a palette.
BLOCKS, GROUPS = (128, 64, 32, 16), (32, 16)


@dataclass(frozen=True)
class Layout:
    format: str
    shape: tuple[int, ...]
    ios: int
    # The dtype of the scales and palettes.
    dtype: torch.dtype
    wanted_block: int = _BLOCK
    wanted_group: int = _GROUP

    @property
    def bits(self) -> int:
        return CODE_BITS[self.format]

    @property
    def is_palette(self) -> bool:
        return self.format.startswith("lut")

    @property
    def has_blocks(self) -> bool:
        """Before iOS 18 a tensor has one palette, or scales along one axis."""
        return self.ios >= 18

    @property
    def block(self) -> int:
        """How many weights of a row share a scale."""
        width = self.shape[-1]
        if self.format != "int4":
            return width
        return block if (block := _divisor(width, self.wanted_block)) >= _BLOCK // 2 else width

    @property
    def group(self) -> int:
        """How many rows share a palette, where the target has blocks."""
        return _divisor(self.shape[-2], self.wanted_group)

    @property
    def operands(self) -> dict[str, tuple[int | None, tuple[int, ...]]]:
        """The arrays that are stored: the bits of an element, or None for a float, and the shape."""
        *outer, rows, width = self.shape
        codes = {"codes": (self.bits, self.shape)}
        if self.is_palette:
            groups = (*outer, rows // self.group, 1)
            return codes | {"palettes": (None, (*groups, 1 << self.bits, 1) if self.has_blocks else (1 << self.bits,))}
        if not self.has_blocks:
            return codes | {"scales": (None, (rows,))}
        blocks = (*outer, rows, width // self.block)
        return codes | {"scales": (None, blocks)} | ({"offsets": (4, blocks)} if self.format == "int4" else {})

    @property
    def bytes(self) -> int:
        float_bits = 8 * self.dtype.itemsize
        return sum(math.ceil(math.prod(shape) * (bits or float_bits) / 8) for bits, shape in self.operands.values())


def _divisor(size: int, wanted: int) -> int:
    """A divisor of `size` that is near `wanted`, because Core ML has no partial blocks."""
    return next(part for part in (*range(wanted, 4 * wanted), *range(wanted, 0, -1)) if size % part == 0)
