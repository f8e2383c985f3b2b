"""A conversation as the user gives it: a system prompt, and messages from Python or from a JSON file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from convert_cli.errors import InputError
from convert_cli.images import parts
from convert_cli.images.files import ImageFile
from convert_cli.textfile import expanded, read_text

Given = str | Path | Sequence[Mapping[str, Any]] | Mapping[str, Any]

_MOST_BYTES = 8 << 20
_SHAPES = 'Write [{"role": "user", "content": "..."}], or {"messages": [...]} with any other keys for the template.'
_INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True)
class History:
    messages: tuple[dict[str, Any], ...] = ()
    # What else the chat template gets, such as `tools`.
    template_keys: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(given: Given | None, system: str | None) -> "History":
        """`given` is the path of a JSON file, or what such a file holds."""
        history = History() if given is None else _checked(*_loaded(given))
        if system is None:
            return history
        if history.instructions.messages:
            raise InputError("The messages have a system prompt, and --system gives another.", "Leave one out.")
        return replace(history, messages=({"role": "system", "content": system}, *history.messages))

    @property
    def instructions(self) -> "History":
        """Only the system prompt and the template's keys."""
        roles = [message["role"] in _INSTRUCTIONS for message in self.messages]
        return replace(self, messages=self.messages[: [*roles, False].index(False)])

    @property
    def awaits_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] not in ("assistant", *_INSTRUCTIONS)

    @property
    def images(self) -> list[ImageFile]:
        return parts.images_of(self.messages)

    def plus(self, role: str, text: str, images: Sequence[ImageFile] = ()) -> "History":
        return replace(self, messages=(*self.messages, {"role": role, "content": parts.asking(text, images)}))

    def without_oldest_turn(self) -> "History | None":
        """A turn runs from one message of the user's to the next. None if only the last is left."""
        kept = self.instructions.messages
        starts = [at for at, message in enumerate(self.messages) if message["role"] == "user" and at > len(kept)]
        return replace(self, messages=kept + self.messages[starts[0] :]) if starts else None


def _loaded(given: Given) -> tuple[Any, str, Path]:
    """The content, what errors call it, and the folder that the paths of its images start from."""
    if not isinstance(given, str | Path):
        return given, "`messages`", Path()
    try:
        return json.loads(read_text(Path(given), _MOST_BYTES)), str(given), expanded(given).parent
    except (ValueError, RecursionError) as error:
        raise InputError(f"{given} is not one JSON value: {error}.", _SHAPES) from error


def _checked(content: Any, label: str, folder: Path) -> History:
    keys = dict(content) if isinstance(content, Mapping) else {"messages": content}
    messages = keys.pop("messages", None)
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"{label} holds no list of messages.", _SHAPES)
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise InputError(f"Message {number} of {label} needs a role and its content.", _SHAPES)
    return History(tuple(parts.with_files(message, label, folder, {}) for message in messages), keys)
