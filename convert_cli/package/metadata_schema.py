"""The stored form of a package's metadata, and the migration from each earlier format.

Adding a field with a default needs no new format: a reader passes over the fields that it does not know. The format
goes up when an earlier reader would misjudge a package, as one of format 1 would misjudge shifted logits.
"""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from convert_cli.images.recipe import Recipe

FORMAT = 2
PREFIX = "coreml-convert."
RECORD_KEY = PREFIX + "record"
# swift-transformers fetches the tokenizer of this name unless it is given one.
NAME_KEY = "co.huggingface.exporters.name"


class _Stored(BaseModel):
    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")


class StoredSettings(_Stored):
    target: str
    precision: str
    context: int | None = None
    length: int | None = None
    weights: str | None = None
    last_logits: bool = False
    static: bool = False
    max_size: int | None = None
    images: bool = False
    image_tokens: int | None = None
    purpose: str = "generation"
    image_recipe: Recipe | None = None


class StoredRepair(_Stored):
    kind: str
    module: str
    detail: str


class StoredOrigin(_Stored):
    value: str
    parameter: str
    transposed: bool
    centred: bool
    first_row: int
    scale: float
    gain: str = ""
    gain_offset: float = 0.0
    whitened: bool = False
    rotated_columns: int = 0
    rotated_rows: bool = False


class StoredCredits(_Stored):
    licence: dict[str, str] = {}
    author: str = ""
    summary: str = ""


class Record(_Stored):
    """`Metadata` says what each field means."""

    version: str
    model: str
    revision: str | None = None
    folder: str | None = None
    fingerprint: str
    settings: StoredSettings
    stop_ids: tuple[int, ...]
    layers: dict[str, tuple[str, ...]]
    weight_errors: dict[str, float]
    weight_origins: dict[str, StoredOrigin] = {}
    stream_scale: float
    stream_is_rotated: bool = False
    routers: tuple[str, ...] = ("",)
    source_options: dict[str, str] = {}
    repairs: tuple[StoredRepair, ...] = ()
    weights_digest: str | None = None
    tokenizer: dict[str, str] = {}
    recipe: dict[str, Any] = {}
    credits: StoredCredits = StoredCredits()
    usage: dict[str, Any] = {}


def read(entries: Mapping[str, str], format: int) -> Record:
    return Record.model_validate(_from_format_1(entries) if format == 1 else json.loads(entries[RECORD_KEY]))


def _from_format_1(entries: Mapping[str, str]) -> dict[str, Any]:
    """Format 1 has an entry for each field."""
    own = {key.removeprefix(PREFIX): value for key, value in entries.items() if key.startswith(PREFIX)}
    return {
        **{name: own.get(name) for name in ("version", "revision", "folder", "fingerprint", "stream_scale")},
        **{name: json.loads(own[name]) for name in ("settings", "layers", "weight_errors")},
        "model": entries[NAME_KEY],
        "stop_ids": [token for token in own["stop_ids"].split(",") if token],
    }
