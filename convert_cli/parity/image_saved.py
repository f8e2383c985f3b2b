"""A saved reference's images: each one's pixels, what the processor made of it, and a sketch of its features."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from pydantic import BaseModel
from torch import Tensor

from convert_cli.errors import InputError
from convert_cli.images.files import ImageFile
from convert_cli.parity.image_probes import Prepared

_HEADER = "images"


@dataclass(frozen=True)
class ImageResults:
    # Each probe's images, by its name.
    shown: Mapping[str, tuple[ImageFile, ...]]
    prepared: Mapping[ImageFile, Prepared]
    # From the model as it was saved, and from the model with a package's compressed encoder.
    sketches: Mapping[ImageFile, Tensor]
    quantised: Mapping[ImageFile, Tensor]
    notes: tuple[str, ...]


class _Header(BaseModel):
    # An image is known by its place in `images`, which has its name.
    images: list[tuple[str, Prepared]]
    shown: dict[str, list[int]]
    notes: tuple[str, ...]


def tensors(results: ImageResults) -> dict[str, Tensor]:
    images = list(results.prepared)
    header = _Header(
        images=[(image.label, prepared) for image, prepared in results.prepared.items()],
        shown={name: list(map(images.index, shown)) for name, shown in results.shown.items()},
        notes=results.notes,
    )
    files = {image: _as_tensor(image.without_metadata()) for image in images}
    kinds = {"file": files, "sketch": results.sketches, "quantised": results.quantised}
    named = {f"{_HEADER}.{kind}.{images.index(image)}": x for kind, own in kinds.items() for image, x in own.items()}
    return named | {_HEADER: _as_tensor(header.model_dump_json().encode())}


def load(path: Path) -> ImageResults:
    try:
        with safetensors.safe_open(path, "pt") as file:
            held = file.get_tensors()
        header = _Header.model_validate_json(held[_HEADER].numpy().tobytes())
        files = (held[f"{_HEADER}.file.{number}"].numpy().tobytes() for number in range(len(header.images)))
        images = [ImageFile.of(content, name) for content, (name, _) in zip(files, header.images, strict=True)]
        shown = {name: tuple(images[number] for number in numbers) for name, numbers in header.shown.items()}
    except (LookupError, ValueError) as error:
        raise InputError(f"The images in {path} are damaged.", "Save it again with --save-reference.") from error

    def of_kind(kind: str) -> dict[ImageFile, Tensor]:
        return {image: held[key] for at, image in enumerate(images) if (key := f"{_HEADER}.{kind}.{at}") in held}

    prepared = {image: prepared for image, (_, prepared) in zip(images, header.images, strict=True)}
    return ImageResults(shown, prepared, of_kind("sketch"), of_kind("quantised"), header.notes)


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
