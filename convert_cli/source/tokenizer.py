"""Loads a tokenizer, and saves it in the form that swift-transformers reads."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from convert_cli.errors import InputError
from convert_cli.source.checkpoint import read_json, refuse_lfs_pointer

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_BESIDE = ("special_tokens_map.json", "chat_template.jinja", "chat_template.json")


def vocabulary_in(folder: Path) -> Path | None:
    return next((file for pattern in _VOCABULARIES for file in folder.glob(pattern)), None)


def load(folder: Path, label: str, trust_remote_code: bool = False) -> Any:
    # Without a vocabulary transformers builds an empty tokenizer and says nothing.
    vocabulary = vocabulary_in(folder)
    if vocabulary is None:
        raise InputError(f"{label} has no tokenizer.", "Save the model's tokenizer there with `save_pretrained`.")
    refuse_lfs_pointer(vocabulary)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(f"The tokenizer of {label} does not load: {error}", "Download or copy it again.") from error


def save(tokenizer: Any, config: Any, source: Path, destination: Path) -> None:
    """The published files are kept where they suffice, because those are what swift-transformers is tested on."""
    destination.mkdir()
    settings = source / "tokenizer_config.json"
    if (source / "tokenizer.json").is_file() and settings.is_file() and "tokenizer_class" in read_json(settings):
        for name in ("tokenizer.json", settings.name, *_BESIDE):
            if (source / name).is_file():
                shutil.copyfile(source / name, destination / name)
    else:
        tokenizer.save_pretrained(destination)
    saved = read_json(destination / settings.name)
    # Some versions of transformers note there the paths that the tokenizer was loaded from.
    kept = {key: value for key, value in saved.items() if not key.endswith(("_file", "name_or_path"))}
    if "chat_template" not in kept and isinstance(tokenizer.chat_template, str):
        kept["chat_template"] = tokenizer.chat_template
    (destination / settings.name).write_text(json.dumps(kept, indent=2), encoding="utf-8")
    described = json.loads(
        config.to_json_string(),
        object_hook=lambda entry: entry | {"_name_or_path": ""} if "_name_or_path" in entry else entry,
    )
    (destination / "config.json").write_text(json.dumps(described, indent=2), encoding="utf-8")


def encode(tokenizer: Any, prompt: str | list[dict[str, Any]], label: str) -> list[int]:
    """Text gets the tokenizer's special tokens. Messages get the chat template, and end where the reply begins."""
    if not isinstance(prompt, str) and not tokenizer.chat_template:
        raise InputError(f"{label} is a chat, and the model has no chat template.", "Give plain text.")
    try:
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt)
        else:
            replies = prompt[-1]["role"] != "assistant"
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=replies, return_dict=False)
    except Exception as error:
        raise InputError(f"The tokenizer rejects {label}: {error}") from error
    if not ids:
        raise InputError(f"{label} has no tokens.", "Give some text.")
    return ids
