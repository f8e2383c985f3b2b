"""Finds the images in chat messages, written as transformers or OpenAI's API has them, and reads their files."""

import base64
import binascii
import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from convert_cli.errors import InputError
from convert_cli.images.files import ImageFile
from convert_cli.textfile import expanded

Message = Mapping[str, Any]
Given = str | Path | bytes | Image.Image | ImageFile

_TYPES, _KEYS = ("image", "image_url"), ("path", "image", "url", "image_url")
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio")
_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")
_SHAPE = 'Write {"type": "image", "path": "photo.jpg"}.'


def opened(given: Given, label: str, folder: Path = Path()) -> ImageFile:
    """A path is taken from `folder`."""
    if isinstance(given, ImageFile):
        return given
    if isinstance(given, Image.Image):
        image = given if given.mode in _PNG_MODES else given.convert("I;16" if given.mode == "I" else "RGBA")
        image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=given.getexif())
        given = file.getvalue()
    if isinstance(given, str) and re.match(r"(?i)data:image/[\w.+-]+;base64,", given):
        try:
            given = base64.b64decode(given.partition(",")[2])
        except binascii.Error as error:
            raise InputError(f"An image of {label} is not valid base64.", _SHAPE) from error
    if isinstance(given, bytes):
        return ImageFile.of(given, f"in {label}")
    if not isinstance(given, str | Path) or not str(given):
        raise InputError(f"An image of {label} names no file.", _SHAPE)
    if re.match(r"(?i)https?://", str(given)):
        raise InputError(f"An image of {label} is a URL, and nothing is downloaded.", "Save it, and give its path.")
    return ImageFile.read(folder / expanded(str(given).removeprefix("file://")))


def part(image: ImageFile) -> dict[str, Any]:
    return {"type": "image", "image": image}


def with_files(message: Message, label: str, folder: Path, known: dict[ImageFile, ImageFile]) -> dict[str, Any]:
    """The message with each of its images as a `part`. `known` gathers them, so that none is held twice."""

    def read(entry: Any) -> Any:
        kind = entry.get("type", "image" * ("image" in entry)) if isinstance(entry, Mapping) else None
        if kind in _OTHER_MEDIA:
            raise InputError(f"A message of {label} has a part of type {kind}, and no package takes video or sound.")
        if kind not in _TYPES:
            return entry
        given = next((entry[key] for key in _KEYS if entry.get(key) is not None), "")
        image = opened(given.get("url", "") if isinstance(given, Mapping) else given, label, folder)
        return part(known.setdefault(image, image))

    content = message.get("content")
    return {**message, "content": list(map(read, content))} if isinstance(content, list) else dict(message)


def images_of(messages: Iterable[Message]) -> list[ImageFile]:
    entries = (entry for message in messages if isinstance(parts := message.get("content"), list) for entry in parts)
    return [entry["image"] for entry in entries if _is_image(entry)]


def without_files(message: Message) -> dict[str, Any]:
    """As a chat template takes it."""
    if not isinstance(content := message.get("content"), list):
        return dict(message)
    return {**message, "content": [{"type": "image"} if _is_image(entry) else entry for entry in content]}


def asking(text: str, images: Iterable[ImageFile]) -> str | list[dict[str, Any]]:
    """The content of a message that shows the images, and then has the text."""
    shown = list(map(part, images))
    return [*shown, {"type": "text", "text": text}] if shown else text


def described(content: Any) -> str:
    """A message's parts as one text, which names each image."""

    def describe(entry: Any) -> str:
        if _is_image(entry):
            return f"[{entry['image'].label}]"
        text = entry.get("text") if isinstance(entry, Mapping) else None
        return text if isinstance(text, str) else json.dumps(entry, ensure_ascii=False)

    return " ".join(map(describe, content if isinstance(content, list) else [content]))


def _is_image(entry: Any) -> bool:
    return isinstance(entry, Mapping) and entry.get("type") == "image"
