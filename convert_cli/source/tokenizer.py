"""Loads a tokenizer, and saves it in the form that swift-transformers reads."""

import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from convert_cli.errors import InputError
from convert_cli.source.checkpoint import read_json, refuse_lfs_pointer

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_BESIDE = ("special_tokens_map.json", "chat_template.jinja", "chat_template.json")


def load(folder: Path, label: str, trust_remote_code: bool = False) -> Any:
    # Without a vocabulary transformers builds an empty tokenizer and says nothing.
    vocabulary = next((file for pattern in _VOCABULARIES for file in folder.glob(pattern)), None)
    if vocabulary is None:
        raise InputError(f"{label} has no tokenizer.", "Save the model's tokenizer there with `save_pretrained`.")
    refuse_lfs_pointer(vocabulary)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(f"The tokenizer of {label} does not load: {error}", "Download or copy it again.") from error


def save(tokenizer: Any, source: Path, destination: Path) -> None:
    """The published files are kept where they suffice, because those are what swift-transformers is tested on."""
    destination.mkdir()
    settings = source / "tokenizer_config.json"
    if (source / "tokenizer.json").is_file() and settings.is_file() and "tokenizer_class" in read_json(settings):
        for name in ("tokenizer.json", settings.name, *_BESIDE):
            if (source / name).is_file():
                shutil.copyfile(source / name, destination / name)
    else:
        tokenizer.save_pretrained(destination)
