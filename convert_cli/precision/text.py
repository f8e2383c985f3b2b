"""The tokens on which ranges are measured. They are few, and chosen where massive activations are known to arise."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from convert_cli.errors import InputError
from convert_cli.source import chat

BUDGET = 384
# How many tokens each kind of text may take from the budget. Tokens from all over the vocabulary take the rest.
_CHAT_START, _CHAT_END, _SPECIAL, _RUN, _PER_SCRIPT, _CODE, _FIRST = 24, 56, 32, 8, 10, 24, 48
# How much of the user's text is added, and how many characters of it stay together.
_USER_TOKENS, _EXCERPT_CHARACTERS = 2048, 512

_SCRIPTS = (
    "On 3 May, Dr. Okafor paid $1,250.\n\nWhy?",
    "明天下午的火车几点出发\N{FULLWIDTH QUESTION MARK}",
    "Где находится вокзал?",
    "أين محطة القطار؟",
    "स्टेशन कहाँ है? 🚆",
)
_CODE_TEXT = '#include <a.h>\nint f(int *p) {\n\treturn p[0] << 2; // "x"\n}\n'
# A template may write today's date, and the package's bytes must not depend on that.
_FIXED_DATE = "{% macro strftime_now(form) %}14 March 2025{% endmacro %}"
_REPEATED = ("\n", " the", "0")
_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "Set a timer."},
]
_PARAMETERS = {"type": "object", "properties": {"minutes": {"type": "integer", "description": "How long."}}}
_TOOLS = [{"type": "function", "function": {"name": "timer", "description": "A timer.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class PackedCall:
    """The tokens of one call. Several texts share it, and a token attends only to its own text."""

    ids: tuple[int, ...]
    # For each token, the position at which its text starts.
    starts: tuple[int, ...]


def built_in(tokenizer: Any, vocabulary: int, outliers: Sequence[int]) -> list[list[int]]:
    """Texts of `BUDGET` tokens in all, the most telling first. `outliers` are tokens with unusual embeddings."""

    def encode(text: str, most: int) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)[:most]

    start = tokenizer.encode("a")[:1]
    named = sorted(tokenizer.all_special_ids)[:8]
    texts = [
        start + _special_tokens(tokenizer),
        *([token] for token in (*named, *outliers)),
        [*start, *outliers],
        _chat(tokenizer),
        start + [token for script in _SCRIPTS for token in encode(script, _PER_SCRIPT)],
        encode(_CODE_TEXT, _CODE),
        *(encode(text, 1) * _RUN for text in _REPEATED),
        start * _RUN,
        *([token] for token in _evenly(range(vocabulary), _FIRST)),
    ]
    # A tokenizer may have ids that the embedding lacks, as Gemma's has.
    texts = [[token for token in text if token < vocabulary] for text in texts]
    rest = _evenly(range(vocabulary - 1, 0, -1), BUDGET - sum(map(len, texts)))
    return [text for text in (*texts, rest) if text]


def excerpts(text: str, count: int, characters: int) -> list[str]:
    """A long text is sampled from end to end, so that most of it is never tokenised."""
    return [text[start : start + characters] for start in _evenly(range(0, len(text), characters), count)]


def from_user(tokenizer: Any, vocabulary: int, text: str) -> list[list[int]]:
    parts = [tokenizer.encode(excerpt) for excerpt in excerpts(text, 32, _EXCERPT_CHARACTERS)]
    most = _USER_TOKENS // max(1, len(parts)) if sum(map(len, parts)) > _USER_TOKENS else None
    return [[token for token in part[:most] if token < vocabulary] for part in parts]


def packed(texts: Iterable[Sequence[int]], length: int) -> Iterator[PackedCall]:
    """Calls of exactly `length` tokens. The last is filled with the first tokens again."""
    tokens = [(number, token) for number, text in enumerate(texts) for token in text]
    filled = list(itertools.islice(itertools.cycle(tokens), -(-len(tokens) // length) * length))
    for first in range(0, len(filled), length):
        numbers, ids = zip(*filled[first : first + length], strict=True)
        starts = (at if numbers[at] != numbers[at - 1] else 0 for at in range(length))
        yield PackedCall(ids, tuple(itertools.accumulate(starts, max)))


def _evenly(choices: Sequence[int], count: int) -> list[int]:
    count = min(count, len(choices))
    return [choices[len(choices) * step // count] for step in range(count)]


def _special_tokens(tokenizer: Any) -> list[int]:
    """Those with a known use come first, because a vocabulary may reserve thousands that are never used."""
    added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
    in_use = sorted({*tokenizer.all_special_ids, *(id for id, token in added.items() if token.content in template)})
    others = sorted(added.keys() - set(in_use))
    return _evenly(in_use, _SPECIAL) + _evenly(others, _SPECIAL - len(in_use))


def _chat(tokenizer: Any) -> list[int]:
    """Both ends of the fullest conversation that the template accepts."""
    attempts = ((_MESSAGES, _TOOLS), (_MESSAGES, None), (_MESSAGES[1:], None))
    for messages, tools in attempts if tokenizer.chat_template else ():
        with suppress(InputError, TemplateError, TypeError, ValueError):
            apply = chat.template(tokenizer, messages, {"tools": tools} if tools else {}, "a chat")
            ids = apply(return_dict=False, chat_template=_FIXED_DATE + apply.keywords["chat_template"])
            return ids[:_CHAT_START] + ids[_CHAT_START:][-_CHAT_END:]
    return []
