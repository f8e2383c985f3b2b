"""A package with its tokenizer, which continues a text or replies in a conversation and keeps its cache meanwhile."""

from collections.abc import Callable
from pathlib import Path

from convert_cli import backends, tasks
from convert_cli.chat import sampling, text
from convert_cli.chat.images import ImagePrompts
from convert_cli.chat.messages import History
from convert_cli.chat.reply import Ending, Reply
from convert_cli.errors import InputError
from convert_cli.images.recipe import IMAGES
from convert_cli.package import filenames
from convert_cli.settings import GateOptions
from convert_cli.source import tokenizer as tokenizers
from convert_cli.tasks.decoding import Decoder

# A conversation is trimmed until this share of the context is free for the reply, or all that the reply may take.
_REPLY_SHARE = 0.25


class Generator:
    def __init__(
        self,
        path: Path,
        options: GateOptions,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        generation_config: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        backend = backends.at(path)
        bundle = backend.open(path)
        metadata, folder = bundle.metadata, filenames.tokenizer_of(path.resolve())
        task = tasks.of_text(metadata.settings)
        if not folder.is_dir():
            raise InputError(f"{folder.name} is not beside {path}.", "Keep the two together, under one name.")
        config = sampling.read_config(folder, metadata.shifts_logits) if generation_config else {}
        self.tokenizer = tokenizers.load(folder, folder.name, trust_remote_code)
        self._context, self._stop_ids = metadata.settings.tokens, metadata.stop_ids
        self._rows, self._max_new_tokens = tokenizers.embedding_rows(folder), max_new_tokens
        self._sampler = sampling.Sampler(config, metadata.stop_ids, temperature, seed)
        self.images = ImagePrompts(path, options, self.tokenizer) if IMAGES in metadata.usage else None
        can_rewind = backend.can_rewind(bundle)
        self._decoder = Decoder(backend.run(bundle, options), task, can_rewind)

    def reply(self, prompt: str | History, on_text: Callable[[str], object]) -> Reply:
        """Passes the text to `on_text` piece by piece."""
        ids = self._encode(prompt, self._context)
        if (length := len(ids)) > self._context:
            raise InputError(f"The prompt has {length} tokens, and the package holds {self._context}.", "Shorten it.")
        if self.images and isinstance(prompt, History):
            self.images.encoder.keep_only(prompt.images)
        cached, choose = self._decoder.reusable(ids), self._sampler.for_reply(length)
        stream, pieces = text.TextStream(self.tokenizer, ids), []

        def show(piece: str) -> None:
            if piece:
                pieces.append(piece)
                on_text(piece)

        ending: Ending = "context"
        while len(ids) <= self._context:
            if (token := choose(ids, self._decoder.logits_after(ids))) in self._stop_ids:
                ending = "end token"
                break
            ids.append(token)
            show(stream.step(token))
            if len(ids) - length == self._max_new_tokens:
                ending = "limit"
                break
        show(stream.finish())
        return Reply("".join(pieces), tuple(ids[length:]), ending, length, cached)

    def trimmed(self, history: History) -> History:
        """Drops the oldest turns until the reply has room. The system prompt and the last turn always stay."""
        room = self._context - min(int(self._context * _REPLY_SHARE), self._max_new_tokens or self._context)
        # A last turn that is far too long is refused here, before the tokenizer takes it once for each older turn.
        alone = history
        while shorter := alone.without_oldest_turn():
            alone = shorter
        self._encode(alone, self._context)
        while len(self._encode(history, None)) > room and (shorter := history.without_oldest_turn()):
            history = shorter
        return history

    def with_reply(self, history: History, reply: Reply) -> History:
        """Decoded alone, the reply lacks the space that some templates put before it themselves."""
        return history.plus("assistant", text.decode(self.tokenizer, reply.tokens))

    def _encode(self, prompt: str | History, most: int | None) -> list[int]:
        if isinstance(prompt, History) and prompt.images:
            if not self.images:
                raise InputError("This package takes no images.", "Convert the model with --images.")
            return self.images.encode(prompt, most, self._rows)
        given, keys = (prompt, None) if isinstance(prompt, str) else (list(prompt.messages), prompt.template_keys)
        return tokenizers.encode(self.tokenizer, given, "The prompt", keys, most_tokens=most, embedding_rows=self._rows)
