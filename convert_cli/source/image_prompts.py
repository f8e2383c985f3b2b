"""Turns a prompt with images into text that has a marker for each, and that text into tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from convert_cli.errors import InputError
from convert_cli.images import parts, tokens
from convert_cli.source import chat
from convert_cli.source.tokenizer import encode


def marked(tokenizer: Any, messages: Sequence[parts.Message], keys: Mapping[str, Any], marker: str, label: str) -> str:
    """A model without a chat template takes one message, as its parts in a row."""
    bare = [parts.without_files(message) for message in messages]
    if not tokenizer.chat_template and len(bare) == 1 and not keys:
        return "".join(
            marker if entry.get("type") == "image" else entry.get("text", "") for entry in bare[0]["content"]
        )
    try:
        return chat.template(tokenizer, bare, keys, label)(tokenize=False)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The chat template rejects {label}: {error}") from error


def check(tokenizer: Any, text: str, marker: str, images: int, label: str, **limits: Any) -> None:
    """Refuses markers that do not match the images, and what `encode` refuses in any prompt with these limits."""
    if words := tokens.expanded(text, marker, [""] * images, label):
        encode(tokenizer, words, label, **limits)


def adds_special_tokens(tokenizer: Any, text: str) -> bool:
    """As in transformers' processors: unless the chat template has written the first of them."""
    return not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
