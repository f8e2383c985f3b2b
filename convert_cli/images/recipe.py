"""How to prepare an image for a model, as data. A folder's manifest holds it in `usage`, as `images`."""

from dataclasses import dataclass
from typing import Literal

# What the manifest calls the recipe and the image encoder.
IMAGES = "images"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/images.md defines each rule of resizing. Sizes are in pixels."""

    resize: Literal["stretch", "split", "fill", "round"]
    resample: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
    # `stretch` and `split` first give the longer side this length, if it is set.
    longest_edge: int | None = None
    # `fill` and `round` keep the area within these.
    min_pixels: int = 0
    max_pixels: int = 0

    # The resized image is cut into squares, row by row.
    tile_size: int
    tokens_per_tile: int
    # The encoder applies these itself, to values from 0 to 255.
    mean: tuple[float, ...]
    std: tuple[float, ...]

    # The chat template writes the marker for each image, and it is replaced by the text that the next four make.
    marker: str
    image_text: str
    tile_text: str = ""
    row_end: str = ""
    grid_end: str = ""
    # `{tokens}` in those texts stands for this token, once for each row of features.
    placeholder: str
    placeholder_id: int

    feature_width: int
    # Whether an image's tokens attend to its later ones too, so that they must all be in one call.
    bidirectional: bool = False
    # Whether the decoder takes `positionIds`, which give an image's tokens their row and column.
    grid_positions: bool = False

    @property
    def takes_grid(self) -> bool:
        """Whether the encoder takes all of an image's tiles in one call. Otherwise it takes one at a time."""
        return self.resize in ("fill", "round")

    @property
    def tiles_per_call(self) -> int:
        return self.max_pixels // self.tile_size**2 if self.takes_grid else 1

    @property
    def max_tokens(self) -> int:
        """The most placeholders that one image can get."""
        side = -(-(self.longest_edge or 0) // self.tile_size) if self.resize == "split" else 1
        return self.tokens_per_tile * (side**2 + 1 if side > 1 else self.tiles_per_call)

    def text(self, rows: int, columns: int) -> str:
        """What replaces the marker of an image with this grid of tiles."""
        text = self.image_text
        if self.resize == "split" and rows * columns > 1:
            line = "".join(self.tile_text.replace("{column}", str(at + 1)) for at in range(columns)) + self.row_end
            text = "".join(line.replace("{row}", str(at + 1)) for at in range(rows)) + self.grid_end + text
        count = self.tokens_per_tile * (rows * columns if self.takes_grid else 1)
        return text.replace("{tokens}", self.placeholder * count)
