"""Draws the images that the gate and the measuring of ranges use. No two tiles or channels of one are alike."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from convert_cli.images.files import ImageFile


def sign(word: str, size: tuple[int, int], seed: int) -> ImageFile:
    """A word on a white board, in front of a sky, grainy ground and coloured shapes."""
    random, (width, height), unit = np.random.RandomState(seed), size, min(size)
    down, across = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    sky = np.stack([40 + 150 * across, 120 + 90 * down, 255 - 70 * across], -1)
    ground = np.array([70, 120, 30]) + random.randint(-30, 30, (height, width, 1))
    image = Image.fromarray(np.where(down[..., None] < 0.7, sky, ground).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for number in range(12):
        x, y, radius = random.randint(width), random.randint(height), unit * random.uniform(0.05, 0.15)
        shape = draw.ellipse if number % 2 else draw.rectangle
        shape((x - radius, y - radius, x + radius, y + radius), tuple(random.randint(0, 256, 3).tolist()))
    font, centre = ImageFont.load_default(min(unit // 2, width // len(word))), (width / 2, height / 2)
    left, top, right, bottom = draw.textbbox(centre, word, font, "mm")
    margin = unit / 16
    draw.rectangle((left - margin, top - margin, right + margin, bottom + margin), "white")
    draw.text(centre, word, "black", font, "mm")
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return ImageFile.of(file.getvalue(), f"the built-in image of {word}")
