"""Turns text into the tokens of a package that answers with one vector. The gate and `convert embed` share this."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from convert_cli.errors import InputError
from convert_cli.validation import suggestion


@dataclass(frozen=True)
class PackageUsage:
    """What an app must know of such a package. It is stored in the metadata, so a field that is added has a default."""

    lengths: tuple[int, ...]
    pad_id: int
    # The tokens after the first of these are the second text of a pair. None for a model without token types.
    separator_id: int | None = None
    # The tokens before, between and after the two texts of a pair, for a tokenizer that takes one text at a time.
    around_pair: tuple[tuple[int, ...], ...] = ()
    lowercase: bool = False
    # By name, what goes before a text. With the chat template it is a system message.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    uses_chat_template: bool = False
    # How embeddings are compared.
    similarity: str | None = None
    # The name of each logit, and the class of torch.nn that turns the logits into scores.
    labels: tuple[str, ...] = ()
    activation: str = "Identity"


@dataclass(frozen=True)
class Text:
    text: str
    # With this the model gets a pair, the query first.
    query: str | None = None
    prompt_name: str | None = None

    def __str__(self) -> str:
        return self.text if self.query is None else f"{self.query} | {self.text}"


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    # How many of the first tokens belong to the prompt.
    prompt_tokens: int = 0
    was_cut: bool = False


class TextEncoder:
    def __init__(self, tokenizer: Any, usage: PackageUsage, embedding_rows: int | None) -> None:
        self._tokenizer = _lowercasing(tokenizer) if usage.lowercase else tokenizer
        self._usage, self._rows = usage, embedding_rows

    def encode(self, given: Text, label: str, most: int, cuts: bool, if_too_long: str = "Shorten it.") -> Encoded:
        """A text of more than `most` tokens is refused, unless the caller `cuts` it."""
        from convert_cli.source import tokenizer as tokenizers

        tokenizer, prompt = self._tokenizer, self._prompt(given.prompt_name)
        parts = [given.text] if given.query is None else [given.query, given.text]
        tokenizers.check_unicode(parts, label)
        starts = [tokenizers.far_longer_start(tokenizer, part, most) for part in parts]
        parts = [start or part for start, part in zip(starts, parts, strict=True)]
        found = self._tokens(prompt, parts)
        if was_cut := len(found["input_ids"]) > most:
            count = f"{'over ' * any(starts)}{len(found['input_ids']):,}"
            found = self._cut(prompt, parts, most) if cuts else found
            if len(found["input_ids"]) > most:
                raise InputError(f"{label} has {count} tokens, and the package takes {most:,}.", if_too_long)
        ids = list(found["input_ids"])
        tokenizers.check_ids(tokenizer, ids, label, self._rows)
        if (separator := self._usage.separator_id) is not None and found["token_type_ids"] != types(ids, separator):
            raise InputError(
                f"{label} holds the token {tokenizer.convert_ids_to_tokens(separator)}, which to the package ends the "
                "first text of a pair.",
                "Leave it out, or give the two texts as a pair.",
            )
        return Encoded(tuple(ids), self._prompt_tokens(prompt), was_cut)

    def _prompt(self, name: str | None) -> str:
        prompts = self._usage.prompts
        if name is not None and name not in prompts:
            raise InputError(
                f"The model has no prompt named {name!r}.",
                suggestion(name, prompts) if prompts else "It has none. Write any prefix in the text itself.",
            )
        return prompts.get(name or self._usage.default_prompt or "", "")

    def _tokens(self, prompt: str, parts: list[str], **options: Any) -> Any:
        if not self._usage.uses_chat_template:
            # As a batch, because alone an empty second text would count as none.
            first, *second = [prompt + parts[0]], *([part] for part in parts[1:])
            batch = self._tokenizer(first, *second, return_token_type_ids=True, **options)
            return {name: rows[0] for name, rows in batch.items()}
        turns = [("system", prompt)] * bool(prompt)
        turns += zip(("user",) if len(parts) == 1 else ("query", "document"), parts, strict=True)
        try:
            return self._tokenizer.apply_chat_template([{"role": role, "content": text} for role, text in turns])
        except Exception as error:
            raise InputError(f"The model's chat template rejects the text: {error}") from error

    def _cut(self, prompt: str, parts: list[str], most: int) -> Any:
        """The longer text of a pair loses its end first. The tokens that close a text stay."""
        if not self._usage.uses_chat_template:
            has_room = most > self._tokenizer.num_special_tokens_to_add(pair=len(parts) > 1)
            return self._tokens(prompt, parts, truncation="longest_first" if has_room else False, max_length=most)
        while (over := len((found := self._tokens(prompt, parts))["input_ids"]) - most) > 0 and any(parts):
            longer = max(range(len(parts)), key=lambda at: len(parts[at]))
            parts = [part[:-over] if at == longer else part for at, part in enumerate(parts)]
        return found

    def _prompt_tokens(self, prompt: str) -> int:
        """As sentence-transformers counts them: with the token that opens a text, and without one that closes it."""
        ids = self._tokenizer.encode(prompt) if prompt and not self._usage.uses_chat_template else []
        return len(ids) - (bool(ids) and ids[-1] in self._tokenizer.all_special_ids)


def types(ids: list[int], separator: int) -> list[int]:
    """The token types that a package computes for itself."""
    first = ids.index(separator) + 1 if separator in ids else len(ids)
    return [0] * first + [1] * (len(ids) - first)


def _lowercasing(tokenizer: Any) -> Any:
    """The normaliser does it, and not `str.lower`, so that special tokens in a text keep their capitals."""
    from tokenizers import normalizers

    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer
