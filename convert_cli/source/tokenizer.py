"""Loads a tokenizer, and saves it in the form that swift-transformers reads."""

import importlib.util
import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from convert_cli.errors import InputError
from convert_cli.progress import Progress
from convert_cli.source import chat
from convert_cli.source.checkpoint import read_json, refuse_lfs_pointer
from convert_cli.source.location import Location

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_TEMPLATE = "chat_template.jinja"


def vocabulary_in(folder: Path) -> Path | None:
    return next((file for name in _VOCABULARIES for file in folder.glob(name) if file.name[0] != "."), None)


def place_for(model: Location, base: Location, with_code: bool, progress: Progress) -> Location:
    """Where a model's tokenizer is: with it, one folder up if it is one checkpoint of a run, or with its base."""
    if vocabulary_in(model.folder):
        return model
    is_checkpoint = (
        re.fullmatch(r"checkpoint-\d+", model.folder.resolve().name) or (model.folder / "trainer_state.json").is_file()
    )
    has_parent = model.subfolder or (is_checkpoint and not model.hub_id)
    if has_parent and vocabulary_in((parent := model.parent(with_code, progress)).folder):
        return parent
    if not vocabulary_in(base.folder):
        raise InputError(f"{base} has no tokenizer.", "Give --tokenizer with a Hub id or a folder that has it.")
    return base


def load(folder: Path, label: str, trust_remote_code: bool = False) -> Any:
    # Without a vocabulary transformers builds an empty tokenizer and says nothing.
    vocabulary = vocabulary_in(folder)
    if vocabulary is None:
        raise InputError(f"{label} has no tokenizer.", "Save the model's tokenizer there with `save_pretrained`.")
    refuse_lfs_pointer(vocabulary)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise _refusal(error, vocabulary, label) from error
    # A multimodal model may keep its template with its processor.
    if not tokenizer.chat_template and (folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer


def _refusal(error: Exception, vocabulary: Path, label: str) -> InputError:
    """transformers takes any file that sentencepiece rejects for tiktoken's, and then asks for that library."""
    reason, other = " ".join(str(error).split()), "give --tokenizer with a copy that has a tokenizer.json."
    if vocabulary.suffix in (".model", ".tiktoken"):
        with vocabulary.open("rb") as file:
            is_tiktoken = re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", file.read(256))
        if is_tiktoken and not importlib.util.find_spec("tiktoken"):
            return InputError(f"The tokenizer of {label} is in tiktoken's format.", f"Install tiktoken, or {other}")
        if not is_tiktoken and "tiktoken" in reason.lower():
            reason = f"{vocabulary.name} is not a whole SentencePiece model."
    if "trust_remote_code" in reason:
        return InputError(
            f"The tokenizer of {label} needs the Python code in its repository.",
            "Read that code, then pass --trust-remote-code.",
        )
    return InputError(f"The tokenizer of {label} does not load: {reason}", f"Download or copy it again, or {other}")


def unknown_token_notes(tokenizer: Any, embedding_rows: int | None) -> list[str]:
    """A warning if tokens were added to the tokenizer and not to the model."""
    unknown = range(embedding_rows or len(tokenizer), len(tokenizer))
    if not unknown:
        return []
    shown = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(list(unknown[:3]))))
    shown += f" and {len(unknown) - 3} more" * (len(unknown) > 3)
    return [
        f"Warning: the tokenizer has tokens that the model lacks ({shown}). The package cannot take text with them."
    ]


def save(tokenizer: Any, config: Any, source: Path, destination: Path) -> None:
    """The published files are kept where they suffice, because those are what swift-transformers is tested on."""
    destination.mkdir()
    settings = source / "tokenizer_config.json"
    if (source / "tokenizer.json").is_file() and settings.is_file() and "tokenizer_class" in read_json(settings):
        for name in ("tokenizer.json", settings.name, "special_tokens_map.json"):
            if (source / name).is_file():
                shutil.copyfile(source / name, destination / name)
    else:
        tokenizer.save_pretrained(destination, save_jinja_files=False)
    _keep_texts_whole(destination / "tokenizer.json")
    saved = read_json(destination / settings.name)
    # Some versions of transformers note there the paths that the tokenizer was loaded from.
    kept = {key: value for key, value in saved.items() if not key.endswith(("_file", "name_or_path"))}
    if isinstance(template := tokenizer.chat_template, dict):
        # Named templates have no file of their own, because both libraries would then read that file alone.
        kept["chat_template"] = [{"name": name, "template": text} for name, text in sorted(template.items())]
    elif template:
        kept["chat_template"] = template
        (destination / _TEMPLATE).write_text(template, encoding="utf-8")
    (destination / settings.name).write_text(json.dumps(kept, indent=2), encoding="utf-8")
    described = json.loads(
        config.to_json_string(),
        object_hook=lambda entry: entry | {"_name_or_path": ""} if "_name_or_path" in entry else entry,
    )
    (destination / "config.json").write_text(json.dumps(described, indent=2), encoding="utf-8")


def _keep_texts_whole(file: Path) -> None:
    """One that was saved after training may cut and pad texts. transformers ignores that, and other libraries obey."""
    # The tokenizers library writes these two first. The rest of the file can be tens of megabytes.
    with suppress(FileNotFoundError), file.open("rb") as opened:
        if re.search(rb'"(truncation|padding)":\s*\{', opened.read(1024)):
            whole = read_json(file) | {"truncation": None, "padding": None}
            file.write_text(json.dumps(whole, ensure_ascii=False), encoding="utf-8")


def embedding_rows(folder: Path) -> int | None:
    """How many tokens the model has, by the config that `save` put beside the tokenizer."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return (config.get("text_config") or config).get("vocab_size")


def encode(
    tokenizer: Any,
    prompt: str | chat.Messages,
    label: str,
    template_keys: Mapping[str, Any] | None = None,
    *,
    most_tokens: int | None = None,
    embedding_rows: int | None = None,
) -> list[int]:
    """Text gets the tokenizer's special tokens. Messages get the chat template, and end where the reply begins.

    `template_keys`, such as `tools`, go to the template. A prompt far longer than `most_tokens` is refused without
    tokenising all of it; the caller checks the exact length. A token past `embedding_rows` is refused by name.
    """
    keys = {name: value for name, value in (template_keys or {}).items() if value is not None}
    if isinstance(prompt, str) and keys:
        raise InputError(f"{label} is plain text, and {min(keys)!r} belongs to a chat.", "Give it as messages.")
    check_unicode([prompt, keys], label)
    try:
        apply = None if isinstance(prompt, str) else chat.template(tokenizer, prompt, keys, label)
        if most_tokens and far_longer_start(tokenizer, apply(tokenize=False) if apply else str(prompt), most_tokens):
            raise InputError(
                f"{label} has more than {2 * most_tokens} tokens, and the package holds {most_tokens}.", "Shorten it."
            )
        ids = apply(return_dict=False) if apply else tokenizer.encode(prompt)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The tokenizer rejects {label}: {error}") from error
    check_ids(tokenizer, ids, label, embedding_rows)
    return ids


def check_unicode(content: Any, label: str) -> None:
    try:
        json.dumps(content, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{label} is not valid Unicode: it holds the lone surrogate {error.object[error.start]!a}.",
            "That is half of a character, or a byte that is not UTF-8. Remove it, or write the whole character.",
        ) from error


def check_ids(tokenizer: Any, ids: list[int], label: str, embedding_rows: int | None) -> None:
    if not ids:
        raise InputError(f"{label} has no tokens.", "Give some text.")
    if embedding_rows and (unknown := max(ids)) >= embedding_rows:
        raise InputError(
            f"{label} has the token {tokenizer.convert_ids_to_tokens(unknown)!r} (id {unknown}), and the model's "
            f"embedding has only {embedding_rows} rows.",
            "The token was added to the tokenizer and not to the model. Leave it out.",
        )


def far_longer_start(tokenizer: Any, text: str, most_tokens: int) -> str | None:
    """A beginning of the text that has over twice `most_tokens`. A whole line of megabytes would take gigabytes."""
    size = 16 * most_tokens + 4096
    while size < len(text):
        if len(tokenizer.encode(text[:size])) > 2 * most_tokens + 64:
            return text[:size]
        size *= 2
    return None
