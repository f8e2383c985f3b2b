"""Does with an image what an app does: follows the manifest's recipe, and runs the encoder."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from convert_cli.calls import Session
from convert_cli.errors import InputError
from convert_cli.images.files import ImageFile
from convert_cli.images.recipe import IMAGES, Recipe
from convert_cli.images.tiling import Tiling
from convert_cli.images.tokens import EncodedImage
from convert_cli.package import filenames
from convert_cli.package.bundle import Bundle
from convert_cli.progress import Progress, silent
from convert_cli.runtime.driver import open_bundle
from convert_cli.settings import GateOptions
from convert_cli.tasks import image_encoder


class ImageRunner:
    def __init__(self, folder: Path, options: GateOptions, progress: Progress = silent) -> None:
        self._options, self._progress = options, progress
        try:
            entry = json.loads((folder / filenames.SPLIT_MANIFEST).read_bytes())["usage"][IMAGES]
            self.recipe: Recipe = TypeAdapter(Recipe).validate_python(entry)
            self.bundle = Bundle.open(folder).companions[entry["encoder"]]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The manifest of {folder} has no sound entry for images.", "Convert it again.") from error
        self._known: dict[ImageFile, EncodedImage] = {}

    def encoded(self, image: ImageFile) -> EncodedImage:
        """An image is encoded at most once, however many prompts or turns show it."""
        if image not in self._known:
            tiling = Tiling(image, self.recipe)
            self._known[image] = EncodedImage(tiling.tokens, tiling.grid, lambda: self._features(tiling))
        return self._known[image]

    def keep_only(self, images: list[ImageFile]) -> None:
        self._known = {image: encoded for image, encoded in self._known.items() if image in images}

    def unload(self) -> None:
        """Frees the weights. The features that were computed stay."""
        vars(self).pop("_session", None)

    @cached_property
    def _session(self) -> Session:
        return open_bundle(self.bundle, self._options).start()

    def _features(self, tiling: Tiling) -> np.ndarray:
        feeds, outputs = list(image_encoder.feeds(tiling)), []
        for number, feed in enumerate(feeds):
            self._progress("Encoding an image", number, len(feeds))
            outputs.append(self._session.predict(feed)[image_encoder.FEATURES])
        return image_encoder.features(tiling, outputs)
