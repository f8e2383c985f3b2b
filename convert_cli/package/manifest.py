"""The manifest of a folder of packages: their order, what passes between them, and the tokenizer."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convert_cli.errors import ConversionError, InputError
from convert_cli.package import filenames, held_caches, placement
from convert_cli.package.features import Feature
from convert_cli.package.metadata import Metadata
from convert_cli.package.reader import Package

# Format 2 has caches that the caller holds. A folder without any is still written as format 1, which more apps read.
FORMAT = 2
# The key in a package's metadata that says whether a call may go back to an earlier position.
CAN_REWIND = "coreml-convert.can_rewind"


def can_rewind(package: Package) -> bool:
    """Packages from before this key may hold recurrent states, so they do not go back."""
    return package.metadata.get(CAN_REWIND) == "true"


def write(folder: Path, parts: Mapping[Path, str], metadata: Metadata, form: str) -> None:
    """`parts` gives the compute units that each package is meant for."""
    settings, packages = metadata.settings, [Package.open(path) for path in parts]
    if (largest := max(package.bytes for package in packages)) > (settings.max_size or largest):
        raise ConversionError(f"A package came to {largest:,} bytes, past --max-size.", "Give a slightly smaller size.")
    caches = held_caches.of(packages[0])
    content = {
        "format": FORMAT if caches else 1,
        "model": metadata.model,
        "form": form,
        "context": settings.tokens,
        "last_logits": settings.last_logits,
        "can_rewind": can_rewind(packages[0]),
        "stop_ids": metadata.stop_ids,
        **({"usage": metadata.usage} if metadata.usage else {}),
        "tokenizer": filenames.SPLIT_TOKENIZER,
        "caches": list(map(dataclasses.asdict, caches)),
        "packages": [_entry(package, parts[package.path]) for package in packages],
    }
    (folder / filenames.SPLIT_MANIFEST).write_text(json.dumps(content, indent=2) + "\n")


def parts(folder: Path) -> dict[Path, str | None]:
    """The packages in order, each with its compute units. The first manifests gave none."""
    path = folder / filenames.SPLIT_MANIFEST
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise InputError(f"{folder} was made by a later coreml-convert.", "Upgrade coreml-convert.")
        found = {folder / entry["path"]: entry.get("compute_units") for entry in content["packages"]}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a manifest of packages.", "Convert the model again.") from error
    if not found or any(part.resolve().parent != folder.resolve() for part in found):
        raise InputError(f"{path} must list packages, all inside its own folder.", "Convert the model again.")
    return found


def _entry(package: Package, compute_units: str) -> dict[str, Any]:
    if compute_units == placement.NEURAL_ENGINE and not placement.suits_neural_engine(package):
        compute_units = placement.GPU
    functions = {
        name: {role: list(map(_feature, getattr(signature, role).values())) for role in ("inputs", "outputs", "states")}
        for name, signature in package.signatures.items()
    }
    return {"path": package.path.name, "bytes": package.bytes, "compute_units": compute_units, "functions": functions}


def _feature(feature: Feature) -> dict[str, Any]:
    """A flexible size is given as its least and greatest value. A flexible output has no shape."""
    shape = [least if least == most else [least, most] for least, most in feature.ranges]
    return {"name": feature.name, "dtype": feature.dtype.name, "shape": shape or None}
