"""Reads the user's prompts: a text file with one per line, or JSON Lines with text or chat messages."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from convert_cli.errors import InputError
from convert_cli.images import parts
from convert_cli.images.files import ImageFile
from convert_cli.parity.passages import PASSAGES
from convert_cli.textfile import expanded, read_text

MOST_BYTES = 8 << 20
MOST_PROMPTS, MOST_IMAGES = 5_000, 64
# Any text may hold a shorter prompt by chance.
_LEAST_SHARED = 32

# Keys that only label a line for its owner.
_LABELS = ("id", "metadata")
# A reranker takes a query with each document, and an embedding model may have named prompts.
_BESIDE_TEXT = ("query", "prompt_name")
_RECORD = re.compile(r'\{.*"(text|prompt|document|messages)"\s*:.*\}')
_SHAPES = 'Each line is a string, {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


@dataclass(frozen=True)
class Prompt:
    line: int
    content: str | list[dict[str, Any]]
    # The other keys of a chat's line, such as `tools`.
    template_keys: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """Of a chat, the last message."""
        content = self.content if isinstance(self.content, str) else self.content[-1].get("content") or ""
        return content if isinstance(content, str) else parts.described(content)

    @property
    def images(self) -> list[ImageFile]:
        return [] if isinstance(self.content, str) else parts.images_of(self.content)

    @property
    def is_answered(self) -> bool:
        return not isinstance(self.content, str) and self.content[-1]["role"] == "assistant"


def digest(prompts: Sequence[Prompt]) -> str:
    """Tells whether a file's prompts have changed. Their order and the file's layout do not count."""
    dump = partial(json.dumps, sort_keys=True, default=lambda image: image.digest)
    entries = sorted(dump([prompt.content, prompt.template_keys]) for prompt in prompts)
    return hashlib.sha256("".join(entries).encode()).hexdigest()[:16]


def read(file: str | Path | None) -> list[Prompt]:
    if file is None:
        return []
    path = Path(file)
    lines = [(number, line) for number, line in enumerate(read_text(path, MOST_BYTES).split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no prompts.", "Write one on each line.")
    if len(lines) > MOST_PROMPTS:
        raise InputError(f"{path} holds {len(lines):,} prompts, and the limit is {MOST_PROMPTS:,}.", "Split the file.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return _with_images([Prompt(number, *_parse(line, f"{path}, line {number},")) for number, line in lines], path)
    if all(_RECORD.fullmatch(line.strip()) for _, line in lines):
        raise InputError(
            f"{path} looks like JSON Lines, and its name says plain text.",
            'Name it .jsonl. To use such lines as they are, wrap each in {"text": ...}.',
        )
    return [Prompt(number, line.strip()) for number, line in lines]


def _with_images(prompts: list[Prompt], path: Path) -> list[Prompt]:
    """Reads the images that the chats name. Their paths start from the folder of the file."""
    result, known = [], dict[ImageFile, ImageFile]()
    for prompt in prompts:
        if not isinstance(prompt.content, str):
            label, folder = f"{path}, line {prompt.line},", expanded(path).parent
            prompt = replace(prompt, content=[parts.with_files(one, label, folder, known) for one in prompt.content])
        if len(known) > MOST_IMAGES:
            raise InputError(f"{path} shows more than the limit of {MOST_IMAGES} images.", "Split the file.")
        result.append(prompt)
    return result


def check_held_out(prompts: Sequence[Prompt], calibration: str) -> None:
    """A package that was fitted to a probe would flatter itself on it. Of a chat, the last message counts."""
    texts = {"one of the gate's built-in passages": PASSAGES} | {
        f"the prompt on line {prompt.line}": [prompt.text] for prompt in prompts
    }
    seen = _letters(calibration)
    for name, own in texts.items():
        if any(len(letters) >= _LEAST_SHARED and letters in seen for letters in map(_letters, own)):
            raise InputError(
                f"The calibration text contains {name}, so the gate would understate the loss.",
                "Calibrate on other text than you check with.",
            )


def _letters(text: str) -> str:
    """The same for a text that is wrapped otherwise, or quoted as JSON."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), text)
    return re.sub(r"\\[nrt]|\W", "", text)


def _parse(line: str, where: str) -> tuple[str | list[dict[str, Any]], dict[str, Any]]:
    """The prompt, and the keys for its chat template."""
    others = {}
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not a whole JSON value.", _SHAPES) from error
    if isinstance(entry, dict):
        given = [key for key in ("text", "prompt", "document", "messages") if key in entry]
        if len(given) > 1:
            raise InputError(f"{where} has both {given[0]!r} and {given[1]!r}.", "Keep the one prompt that is meant.")
        others = {key: value for key, value in entry.items() if key not in (*given, *_LABELS) and value is not None}
        entry = entry[given[0]] if given else None
    is_chat = isinstance(entry, list) and all(map(_is_message, entry))
    if not entry or not (is_chat or isinstance(entry, str)):
        raise InputError(f"{where} does not hold one prompt.", _SHAPES)
    if not is_chat and (unknown := [key for key in others if key not in _BESIDE_TEXT]):
        raise InputError(
            f"{where} has the key {unknown[0]!r}, and only a chat's keys can reach the model.",
            "Remove it, or give the prompt as messages.",
        )
    return entry, others


def _is_message(entry: Any) -> bool:
    """An assistant's turn that only calls a tool needs no content."""
    return (
        isinstance(entry, dict) and isinstance(entry.get("role"), str) and ("content" in entry or "tool_calls" in entry)
    )
