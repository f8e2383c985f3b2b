"""Opens a bundle: the folder that apple/coreai-models loads, with `metadata.json`, an asset and a tokenizer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from convert_cli.coreai.bytecode import Bytecode
from convert_cli.coreai.program import Program
from convert_cli.errors import InputError
from convert_cli.package import filenames, metadata_schema
from convert_cli.package.metadata import Metadata
from convert_cli.package.saved import Choice

# The version of `metadata.json` that Apple's package reads.
VERSION = "0.2"
ASSET, PROGRAM, HASH = f"model{filenames.ASSET_SUFFIX}", "main.mlirb", "main.hash"
_IN_ASSET = (PROGRAM, "metadata.json")
# The key, among the user data, of the values that hold the routers' choices.
CHOICES = metadata_schema.PREFIX + "choices"
_AGAIN = "Convert the model again."


@dataclass(frozen=True)
class AIBundle:
    path: Path
    # The content of `metadata.json`.
    described: dict[str, Any]
    asset: Path
    file: Bytecode
    metadata: Metadata
    choices: dict[str, Choice]

    @staticmethod
    def open(path: Path) -> "AIBundle":
        if path.suffix == filenames.ASSET_SUFFIX:
            raise InputError(f"{path} is an asset, not a bundle.", "Give the folder that holds it and its tokenizer.")
        listing = path / filenames.BUNDLE_METADATA
        try:
            described = json.loads(listing.read_bytes())
            asset, entries = path / described["assets"]["main"], dict(described.get("user_data") or {})
            choices = {name: (router, n) for name, (router, n) in json.loads(entries.get(CHOICES, "{}")).items()}
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(f"{listing} is missing, damaged, or not that of a Core AI bundle.", _AGAIN) from error
        metadata = Metadata.from_entries(entries, path)
        if asset.resolve().parent != path.resolve() or not all((asset / name).is_file() for name in _IN_ASSET):
            raise InputError(f"{listing} names {asset.name}, and {path} holds no such .aimodel, whole.", _AGAIN)
        try:
            return AIBundle(path, described, asset, Bytecode(asset / PROGRAM), metadata, choices)
        except (IndexError, KeyError, ValueError) as error:
            raise InputError(f"{asset / PROGRAM} is damaged: {error}.", _AGAIN) from error

    @cached_property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.asset.iterdir())

    @contextmanager
    def program(self) -> Iterator[Program]:
        try:
            with Program.open(self.file) as program:
                yield program
        except RuntimeError as error:
            raise InputError(f"Core AI cannot read {self.file.path}: {error}", _AGAIN) from error
