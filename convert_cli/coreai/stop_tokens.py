"""Tells Apple's Swift package where a reply ends. It reads that from the tokenizer's settings alone."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convert_cli.source.checkpoint import read_json

# `LanguageConfig.additionalStopTokenIds` stops at every token in this list, besides the tokenizer's `eos_token`.
_KEY = "additional_special_tokens"
# transformers takes these for special tokens too, and Apple's package does not read them.
_OTHERS = "extra_special_tokens"


def declare(folder: Path, tokenizer: Any, stop_ids: Sequence[int]) -> None:
    """Only added tokens are listed, because listing any other would change how transformers splits a text."""
    path, added = folder / "tokenizer_config.json", tokenizer.added_tokens_decoder
    settings = read_json(path)
    published = settings.get(_KEY) or []
    stops = [str(added[number]) for number in stop_ids if number in added and number != tokenizer.eos_token_id]
    if published and not settings.get(_OTHERS):
        settings[_OTHERS] = published
    if published or stops:
        path.write_text(json.dumps(settings | {_KEY: stops}, indent=2), encoding="utf-8")


def undeclared(folder: Path, stop_ids: Sequence[int]) -> list[int]:
    """The stop tokens that `declare` could not list."""
    path = folder / "tokenizer.json"
    added = {token["id"] for token in read_json(path).get("added_tokens") or ()} if path.is_file() else stop_ids
    return [number for number in stop_ids if number not in added]
