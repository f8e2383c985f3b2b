"""Reads an image as phones and screenshots save it, and gives it upright, opaque and in 8-bit RGB."""

import hashlib
import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from convert_cli.errors import InputError
from convert_cli.textfile import expanded

MOST_PIXELS, MOST_BYTES = 110_000_000, 200 << 20
_FORMATS = ("JPEG", "PNG", "WEBP")
# The EXIF orientations that exchange width and height.
_SIDEWAYS = (5, 6, 7, 8)
_TOO_LARGE = "Scale it down. The model sees far fewer."


@dataclass(frozen=True)
class ImageFile:
    """Two are equal if their bytes are. The pixels are decoded only when they are needed, and are never kept."""

    digest: str
    name: str = field(compare=False)
    content: bytes = field(compare=False, repr=False)
    # Width and height, once it is upright.
    size: tuple[int, int] = field(compare=False)

    @staticmethod
    def read(path: str | Path) -> "ImageFile":
        try:
            with expanded(path).open("rb") as file:
                content = file.read(MOST_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"The image {path} cannot be read: {getattr(error, 'strerror', error)}.") from error
        if len(content) > MOST_BYTES:
            raise InputError(f"The image {path} is past the limit of {MOST_BYTES >> 20} MiB.", _TOO_LARGE)
        return ImageFile.of(content, str(path))

    @staticmethod
    def of(content: bytes, name: str) -> "ImageFile":
        with _opened(content, name) as image:
            is_sideways = _orientation(image) in _SIDEWAYS
            size = (image.height, image.width) if is_sideways else image.size
        return ImageFile(hashlib.sha256(content).hexdigest()[:32], name, content, size)

    @property
    def label(self) -> str:
        """What reports call it. Its folder may be private."""
        return Path(self.name).name

    def decoded(self) -> Image.Image:
        """What is transparent becomes white, as in transformers' processors. A colour profile is ignored, as there."""
        with _opened(self.content, self.name) as opened:
            if _orientation(opened):
                ImageOps.exif_transpose(opened, in_place=True)
            image: Image.Image = opened
            if image.mode.startswith("I"):
                image = _narrowed(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def without_metadata(self) -> bytes:
        """A PNG of the decoded pixels alone. A photo's own file may tell where it was taken, and by whom."""
        image = self.decoded()
        image.info.clear()
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def _orientation(image: Image.Image) -> int | None:
    """EXIF that cannot be read says nothing, as to any viewer."""
    with suppress(SyntaxError, struct.error):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _narrowed(grey: Image.Image) -> Image.Image:
    """Pillow would clip 16 bits of grey to 8, and make nearly all of it white."""
    shades = [round(value / 257) for value in range(1 << 16)]
    if isinstance(clear := grey.info.pop("transparency", None), int):
        shades[clear] = 255
    return grey.convert("I").point(shades, "L")


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    too_large = InputError(f"The image {name} is past the limit of {MOST_PIXELS // 10**6} megapixels.", _TOO_LARGE)
    try:
        # Pillow warns of a size that phones reach, and of the odd EXIF fields that they write.
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        if content[4:8] == b"ftyp":
            raise InputError(
                f"The image {name} is HEIC, AVIF or a video, which is not read.",
                "Export it as JPEG. On a Mac: sips -s format jpeg IN --out OUT.jpg",
            ) from error
        raise InputError(f"The image {name} is not a JPEG, PNG or WebP file.", "Save it as one of those.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"The image {name} is damaged or cut short: {error}.", "Copy it again.") from error
