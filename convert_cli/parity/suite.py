"""Chooses the probes for a package: the built-in ones for its form, and then the user's prompts."""

import dataclasses
from collections.abc import Iterator, Sequence

from convert_cli.errors import InputError
from convert_cli.parity import probe_tokens
from convert_cli.parity.passages import PASSAGES
from convert_cli.parity.prompts import Prompt
from convert_cli.source import configuration
from convert_cli.source.model import Source
from convert_cli.source.tokenizer import encode
from convert_cli.tasks.probes import Probe, ProbeText
from convert_cli.tasks.text import TextTask

MOST_PROMPT_TOKENS = 200_000
_SPREAD = 32


def build(source: Source, task: TextTask, prompts: Sequence[Prompt] = ()) -> tuple[Probe, ...]:
    suite = _Suite(source, task)
    probes = [*suite.built_in(), *suite.of_prompts(prompts)]
    if max(max(probe.ids) for probe in probes) >= probe_tokens.vocabulary_size(source):
        raise InputError(f"The tokenizer of {source.location} has tokens that the model lacks.", "Use the model's own.")
    return tuple(map(task.suited, probes))


class _Suite:
    def __init__(self, source: Source, task: TextTask) -> None:
        self._source, self._task, self._size = source, task, task.size
        pad = source.tokenizer.pad_token_id or 0
        self._pad = pad if pad < probe_tokens.vocabulary_size(source) else 0

    def built_in(self) -> Iterator[Probe]:
        source, size = self._source, self._size
        passages = [probe_tokens.text(source, number, size) for number in range(len(PASSAGES))]
        windows = [window for window in configuration.windows(source.config) if window < size]
        layer_types = frozenset(getattr(source.config.get_text_config(), "layer_types", None) or ())
        yield from self._task.own_probes(ProbeText(passages, self._pad, windows, layer_types))
        yield self._whole("vocabulary", probe_tokens.spread(source, min(size, _SPREAD)))
        yield self._whole("special tokens", probe_tokens.special_tokens(source, size))
        for number, (message, ids) in enumerate(probe_tokens.chats(source), 1):
            if len(ids) <= size:
                yield dataclasses.replace(self._whole(f"chat {number}", ids), prompt=message)
            elif number == 1:
                # A chat that is cut short gets no reply, and still shows how the template's tokens fare.
                yield self._whole("chat 1", ids[:size])

    def of_prompts(self, prompts: Sequence[Prompt]) -> Iterator[Probe]:
        size, total = self._size, 0
        for prompt in prompts:
            if prompt.images:
                raise InputError(
                    f"The prompt on line {prompt.line} shows an image, and the package takes none.",
                    "Convert with --images.",
                )
            label, rows = f"the prompt on line {prompt.line}", probe_tokens.vocabulary_size(self._source)
            ids = encode(
                self._source.tokenizer,
                prompt.content,
                label,
                prompt.template_keys,
                most_tokens=size,
                embedding_rows=rows,
            )
            if len(ids) > size:
                raise InputError(
                    f"The prompt on line {prompt.line} has {len(ids)} tokens, and the package holds {size}.",
                    f"Shorten it, or convert with a larger --{self._task.size_option}.",
                )
            if (total := total + self._task.tokens_computed(len(ids))) > MOST_PROMPT_TOKENS:
                raise InputError(f"The prompts pass the limit of {MOST_PROMPT_TOKENS:,} tokens.", "Split the file.")
            probe = dataclasses.replace(self._whole(f"line {prompt.line}", ids), line=prompt.line)
            if not prompt.is_answered:
                yield dataclasses.replace(probe, prompt=prompt.text)
                continue
            yield probe
            # A chat that ends with the answer, as training data does, gets its reply from the turn before that.
            if (
                question := dataclasses.replace(prompt, content=prompt.content[:-1])
            ).content and not question.is_answered:
                ids = encode(self._source.tokenizer, question.content, label, prompt.template_keys)
                probe = self._whole(f"line {prompt.line}, unanswered", ids[:size])
                yield dataclasses.replace(probe, line=prompt.line, prompt=question.text)

    def _whole(self, name: str, ids: list[int]) -> Probe:
        return self._task.probe(name, ids, self._pad)
