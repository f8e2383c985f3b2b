"""Resizes an image and cuts it into tiles, as a recipe says. Each rule rounds as its models' processors do."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from convert_cli.errors import InputError
from convert_cli.images.files import ImageFile
from convert_cli.images.recipe import Recipe

# Width and height.
Size = tuple[int, int]


@dataclass(frozen=True)
class Tiling:
    image: ImageFile
    recipe: Recipe

    @cached_property
    def sizes(self) -> list[Size]:
        """The image is resized to each of these in turn."""
        recipe, size = self.recipe, self.image.size
        first = [size := _with_longest_edge(size, recipe.longest_edge)] if recipe.longest_edge else []
        columns, rows = _GRIDS[recipe.resize](size, recipe)
        if recipe.takes_grid and rows * columns > recipe.tiles_per_call:
            raise InputError(
                f"{self.image.name} is too narrow: it needs {rows * columns} tiles, and the package takes "
                f"{recipe.tiles_per_call}.",
                "Crop it, or convert with a larger --image-tokens.",
            )
        return [*first, (columns * recipe.tile_size, rows * recipe.tile_size)]

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns."""
        width, height = self.sizes[-1]
        return height // self.recipe.tile_size, width // self.recipe.tile_size

    @property
    def has_overview(self) -> bool:
        """Whether the whole image follows its tiles, shrunk to one more."""
        return self.recipe.resize == "split" and self.grid != (1, 1)

    @property
    def tokens(self) -> int:
        return (math.prod(self.grid) + self.has_overview) * self.recipe.tokens_per_tile

    @property
    def text(self) -> str:
        return self.recipe.text(*self.grid)

    def tiles(self) -> np.ndarray:
        """`[tiles, height, width, RGB]` in bytes, row by row."""
        image, resample = self.image.decoded(), Image.Resampling[self.recipe.resample.upper()]
        for size in self.sizes:
            image = image.resize(size, resample)
        (rows, columns), side = self.grid, self.recipe.tile_size
        tiles = np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
        if self.has_overview:
            return np.concatenate([tiles, np.asarray(image.resize((side, side), resample))[None]])
        return tiles


def _in_proportion(size: Size, longer: int) -> Size:
    ratio = size[0] / size[1]
    return (longer, int(longer / ratio)) if ratio >= 1 else (int(longer * ratio), longer)


def _with_longest_edge(size: Size, edge: int) -> Size:
    """The shorter side is rounded up to an even number."""
    width, height = _in_proportion(size, edge)
    return (edge, max(1, height + height % 2)) if size[0] >= size[1] else (max(1, width + width % 2), edge)


def _split(size: Size, recipe: Recipe) -> Size:
    side = recipe.tile_size
    width, height = _in_proportion(size, math.ceil(max(size) / side) * side)
    return max(1, math.ceil(width / side)), max(1, math.ceil(height / side))


def _fill(size: Size, recipe: Recipe) -> Size:
    scale, most = math.sqrt(recipe.max_pixels / math.prod(size)), recipe.tiles_per_call
    columns, rows = (math.floor(scale * length / recipe.tile_size) for length in size)
    if not rows:
        return min(size[0] // size[1], most), 1
    return (columns, rows) if columns else (1, min(size[1] // size[0], most))


def _round(size: Size, recipe: Recipe) -> Size:
    side, area = recipe.tile_size, math.prod(size)
    columns, rows = (round(length / side) for length in size)
    if columns * rows * side**2 > recipe.max_pixels:
        shrink = math.sqrt(area / recipe.max_pixels)
        columns, rows = (max(1, math.floor(length / shrink / side)) for length in size)
    elif columns * rows * side**2 < recipe.min_pixels:
        growth = math.sqrt(recipe.min_pixels / area)
        columns, rows = (math.ceil(length * growth / side) for length in size)
    return columns, rows


# Each rule gives the columns and rows of tiles.
_GRIDS = {"stretch": lambda size, recipe: (1, 1), "split": _split, "fill": _fill, "round": _round}
