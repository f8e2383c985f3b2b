"""`convert generate PACKAGE PROMPT`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from convert_cli.errors import ConversionError, InputError
from convert_cli.package import layout
from convert_cli.package.bundle import Bundle
from convert_cli.runtime import callers
from convert_cli.runtime.driver import open_bundle
from convert_cli.runtime.interface import Call, Session
from convert_cli.settings import GateOptions, Settings
from convert_cli.source import tokenizer as tokenizers

Ending = Literal["end token", "context", "limit"]


def generate(
    path: Path,
    prompt: str,
    emit: Callable[[str], None],
    *,
    chat: bool = False,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    seed: int | None = None,
    options: GateOptions = GateOptions(),  # noqa: B008  (frozen)
    trust_remote_code: bool = False,
) -> Ending:
    """Passes the continuation to `emit` as it comes, and returns why it ended."""
    bundle = Bundle.open(path)
    metadata, folder = bundle.metadata, layout.tokenizer_of(path.resolve())
    if not folder.is_dir():
        raise InputError(f"{folder.name} is not beside {path}.", "Keep the two together, under one name.")
    tokenizer = tokenizers.load(folder, folder.name, trust_remote_code)
    ids = tokenizers.encode(tokenizer, [{"role": "user", "content": prompt}] if chat else prompt, "the prompt")
    room = metadata.settings.tokens
    if len(ids) > room:
        raise InputError(f"The prompt has {len(ids)} tokens, and the package holds {room}.", "Shorten it.")

    session = open_bundle(bundle, options).start()
    text, random, made = _Text(tokenizer, ids), np.random.default_rng(seed), 0
    ending: Ending = "context"
    for logits in _predictions(session, metadata.settings, ids):
        if not np.isfinite(logits).all():
            raise ConversionError("The package gave NaN or infinite logits.", "`convert verify` can tell where.")
        # The largest of the logits plus Gumbel noise is a sample from their softmax.
        token = int((logits + temperature * random.gumbel(size=len(logits)) if temperature else logits).argmax())
        if token in metadata.stop_ids:
            ending = "end token"
            break
        ids.append(token)
        emit(text.grown())
        if (made := made + 1) == max_new_tokens:
            ending = "limit"
            break
    emit(text.grown(final=True))
    return ending


def _predictions(session: Session, settings: Settings, ids: list[int]) -> Iterator[np.ndarray]:
    """The logits after the last of `ids`, to which the caller adds a token each time."""
    fed, most = 0, settings.static_counts["prefill"] if settings.static else callers.CHUNK
    while len(ids) <= settings.tokens:
        new = ids if settings.length else ids[fed : fed + most]
        last = 0 if settings.last_logits else len(new) - 1
        if settings.length:
            padding = [0] * (settings.length - len(ids))
            call, fed = Call(callers.fixed(ids + padding, [1] * len(ids) + padding), [last]), len(ids)
        else:
            call, fed = callers.cached(settings, "swift", new, fed, [last]), fed + len(new)
        logits = session.predict(call.feed, call.function)["logits"]
        if fed == len(ids):
            yield logits[0, last]


class _Text:
    """Decodes a growing list of ids. A token's text can depend on those before it, and a character can span several."""

    def __init__(self, tokenizer: Any, ids: list[int]) -> None:
        self._tokenizer, self._ids = tokenizer, ids
        self._start, self._shown = max(0, len(ids) - 8), len(ids)

    def grown(self, final: bool = False) -> str:
        before, after = (
            self._tokenizer.decode(
                self._ids[self._start : stop], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for stop in (self._shown, len(self._ids))
        )
        if not final and (len(after) <= len(before) or after.endswith("\N{REPLACEMENT CHARACTER}")):
            return ""
        self._start, self._shown = self._shown, len(self._ids)
        return after[len(before) :]
