"""Chooses the cases for a package that answers with one vector: its task's texts, each length, and the user's texts."""

import dataclasses
from collections.abc import Iterator, Sequence

from convert_cli.errors import InputError
from convert_cli.parity import probe_tokens
from convert_cli.parity.passages import PASSAGES
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.suite import MOST_PROMPT_TOKENS
from convert_cli.source.model import Source
from convert_cli.tasks.tokenising import Encoded, PackageUsage, Text, TextEncoder
from convert_cli.tasks.vector import Case, VectorTask

# Every text costs a package of one long length as much as a full one, so such a package gets fewer.
_TEXT_TOKENS, _LEAST_TEXTS = 8192, 8
_SPREAD = 32


def build(source: Source, task: VectorTask, usage: PackageUsage, prompts: Sequence[Prompt]) -> tuple[Case, ...]:
    encoder = TextEncoder(source.tokenizer, usage, probe_tokens.vocabulary_size(source))
    return *_built_in(source, task, usage, encoder), *_of_prompts(task, encoder, prompts)


def _built_in(source: Source, task: VectorTask, usage: PackageUsage, encoder: TextEncoder) -> Iterator[Case]:
    def case(name: str, text: Text, most: int) -> Case:
        larger = f"Give a larger --{task.size_option}."
        encoded = encoder.encode(text, "With its special tokens, a short text", most, cuts=True, if_too_long=larger)
        return Case(name, encoded, task.length_for(encoded), text)

    texts = list(task.texts(usage))[: max(_LEAST_TEXTS, _TEXT_TOKENS // task.lengths[0])]
    cases = [case(f"text {number}", text, task.size) for number, text in enumerate(texts, 1)]
    yield from cases
    # Much padding leaves a sliding window nothing but padding to attend to.
    longer = (length for length in task.lengths if length > cases[0].length)
    yield from (dataclasses.replace(cases[0], name=f"padded to {length}", length=length) for length in longer)
    for number, length in enumerate(length for length in task.lengths if length >= cases[0].length):
        joined = "".join(PASSAGES[(number + at) % len(PASSAGES)] for at in range(length // 32 + 1))
        filled = case(f"fills {length}", dataclasses.replace(texts[0], text=joined), length)
        yield dataclasses.replace(filled, text=dataclasses.replace(filled.text, text=f"{joined[:200]}..."))
    # The tokens go where a text's own would be, between those that open and close it.
    ids, spread = cases[0].encoded.ids, probe_tokens.spread(source, _SPREAD)[1:]
    middle = tuple(spread[:: -(-_SPREAD // max(1, task.size - 2))])
    encoded = Encoded((ids[0], *middle, ids[-1])[: task.size])
    yield Case("vocabulary", encoded, task.length_for(encoded), Text(source.tokenizer.decode(middle)))


def _of_prompts(task: VectorTask, encoder: TextEncoder, prompts: Sequence[Prompt]) -> Iterator[Case]:
    total = 0
    for prompt in prompts:
        label = f"The prompt on line {prompt.line}"
        text = task.accepted(_text(prompt, label), label)
        larger = f"Shorten it, or convert with a larger --{task.size_option}."
        encoded = encoder.encode(text, label, task.size, cuts=False, if_too_long=larger)
        if (total := total + task.length_for(encoded)) > MOST_PROMPT_TOKENS:
            raise InputError(f"Padded, the prompts pass the limit of {MOST_PROMPT_TOKENS:,} tokens.", "Split the file.")
        yield Case(f"line {prompt.line}", encoded, task.length_for(encoded), text, prompt.line)


def _text(prompt: Prompt, label: str) -> Text:
    keys = prompt.template_keys
    if not isinstance(prompt.content, str):
        raise InputError(f"{label} is a chat, and this model takes plain text.", 'Write it as {"text": "..."}.')
    if not all(isinstance(value, str) for value in keys.values()):
        raise InputError(f"{label} has a query or a prompt_name that is not text.", "Put it in quotes.")
    return Text(prompt.content, keys.get("query"), keys.get("prompt_name"))
