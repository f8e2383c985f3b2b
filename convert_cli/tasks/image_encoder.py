"""The package that turns an image's tiles into features. It goes in the folder of the decoder that takes them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from convert_cli.calls import Feed
from convert_cli.errors import InputError
from convert_cli.images.recipe import Recipe
from convert_cli.interface import Input, Interface
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions, Settings
from convert_cli.tasks.task import Task, integers

if TYPE_CHECKING:
    from convert_cli.export.step import Step
    from convert_cli.images.tiling import Tiling

PIXELS, GRID, FEATURES = "pixels", "grid", "imageFeatures"


def feeds(tiling: "Tiling") -> Iterator[Feed]:
    """The encoder's inputs for each of the calls that an image takes."""
    tiles, recipe = tiling.tiles().astype(np.float16), tiling.recipe
    if recipe.takes_grid:
        padding = [(0, recipe.tiles_per_call - len(tiles)), *[(0, 0)] * 3]
        yield {PIXELS: np.pad(tiles, padding), GRID: integers(tiling.grid)}
    else:
        yield from ({PIXELS: tile[None]} for tile in tiles)


def features(tiling: "Tiling", outputs: Iterable[np.ndarray]) -> np.ndarray:
    """A row for each of the image's tokens, from the outputs of those calls."""
    return np.concatenate([output[0] for output in outputs])[: tiling.tokens]


def sample(recipe: Recipe) -> "Tiling":
    """The image that ranges are measured on, which is none of the gate's. It takes one call."""
    from convert_cli.images import drawing
    from convert_cli.images.tiling import Tiling

    return Tiling(
        drawing.sign("Exit 47", (600, 600), 0), recipe if recipe.takes_grid else replace(recipe, resize="stretch")
    )


class ImageEncoder(Task):
    name, purpose = "image encoder", "encoding images"
    size_option, default_size = "length", 1
    takes_text = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        assert settings.image_recipe
        self.recipe = settings.image_recipe

    @property
    def form(self) -> str:
        return self.name

    @property
    def interface(self) -> Interface:
        recipe = self.recipe
        inputs = {PIXELS: Input("fp16", (recipe.tiles_per_call, recipe.tile_size, recipe.tile_size, 3))}
        return Interface({"main": inputs | ({GRID: Input("int32", (2,))} if recipe.takes_grid else {})}, FEATURES)

    def step(self, model: Any, function: str) -> "Step":
        from convert_cli.export.towers import TowerStep

        return TowerStep(model, self.recipe)

    def sample_feed(self, companions: Sequence[np.ndarray]) -> Feed:
        return next(feeds(sample(self.recipe)))

    def first_feed(self, ids: Sequence[int]) -> NoReturn:
        raise TypeError("An image encoder takes no text.")

    def gate(self, options: GateOptions, progress: Progress) -> NoReturn:
        raise InputError("An image encoder is checked together with its decoder.", "Give the folder that holds both.")
