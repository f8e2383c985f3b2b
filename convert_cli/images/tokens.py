"""The tokens that stand for an image in a prompt. Each knows its image, so a list of tokens is a whole prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convert_cli.errors import InputError


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An image's rows of features, which are computed when the first of them is needed."""

    count: int
    # The rows and columns of its tiles.
    grid: tuple[int, int]
    compute: Callable[[], np.ndarray]

    @cached_property
    def features(self) -> np.ndarray:
        return self.compute()


class Placeholder(int):
    """It equals only the same row of the same image, so a cache that holds one image is never taken for another's."""

    image: EncodedImage
    row: int

    def __new__(cls, token: int, image: EncodedImage, row: int) -> "Placeholder":
        self = super().__new__(cls, token)
        self.image, self.row = image, row
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placeholder) and (self.image, self.row) == (other.image, other.row)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def expanded(text: str, marker: str, replacements: Sequence[str], label: str) -> str:
    """The text with each image's marker replaced."""
    first, *rest = text.split(marker)
    if len(rest) > len(replacements):
        raise InputError(f"{label} has {marker} in its text, which stands for an image.", "Leave it out.")
    if len(rest) < len(replacements):
        raise InputError(
            f"The chat template leaves out an image of {label[0].lower()}{label[1:]}.",
            "Put images in the user's messages, and use the model's own template.",
        )
    return first + "".join(image + following for image, following in zip(replacements, rest, strict=True))


def with_images(ids: Sequence[int], placeholder: int, images: Sequence[EncodedImage], label: str) -> list[int]:
    """Ties each placeholder to its row of features."""
    rows = [Placeholder(placeholder, image, row) for image in images for row in range(image.count)]
    if (count := ids.count(placeholder)) != len(rows):
        raise InputError(
            f"{label} has {count} tokens that stand for images, and its images need {len(rows)}.",
            "Leave that token out of the text.",
        )
    remaining = iter(rows)
    return [next(remaining) if token == placeholder else token for token in ids]


def run_start(ids: Sequence[int], at: int) -> int:
    """`at`, or where its image begins if a cut before `at` would part that image's tokens."""
    token = ids[at] if at < len(ids) else None
    return at - token.row if isinstance(token, Placeholder) else at


def grid_positions(ids: Sequence[int]) -> np.ndarray:
    """`[time, row, column]` for each token. Text counts on in all three, from past the longer side of an image."""
    positions, following = np.zeros((3, len(ids)), np.int32), 0
    for at, token in enumerate(ids):
        positions[:, at] = following
        if isinstance(token, Placeholder):
            positions[1:, at] += divmod(token.row, token.image.grid[1])
            following += max(token.image.grid) * (token.row == token.image.count - 1)
        else:
            following += 1
    return positions
