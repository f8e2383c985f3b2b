"""What the tasks that answer each padded text with one vector share. docs/embeddings.md shows how to add one."""

import dataclasses
import inspect
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from convert_cli.calls import Feed
from convert_cli.errors import InputError
from convert_cli.interface import Input, Interface
from convert_cli.measures import Measure
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions, Settings
from convert_cli.tasks import calibration_text, sample_texts, tokenising
from convert_cli.tasks.fixed import MASK
from convert_cli.tasks.static import Static
from convert_cli.tasks.task import TOKENS, Calibration, Task, integers
from convert_cli.tasks.tokenising import Encoded, PackageUsage, Text, TextEncoder

if TYPE_CHECKING:
    from convert_cli.export.step import Step
    from convert_cli.parity.vector_gate import VectorGate
    from convert_cli.source.model import Source

_SHORTEST, _LONGEST_MEASURED = 32, 512
_CALIBRATION_TEXTS, _CALIBRATION_TOKENS = 96, 48


@dataclass(frozen=True)
class Case:
    """A probe: tokens that both PyTorch and the package get, and the length to which the package's are padded."""

    name: str
    encoded: Encoded
    length: int
    text: Text
    # The line of the user's file that it comes from. A built-in case has none.
    line: int | None = None


@dataclass(frozen=True)
class Compared:
    """What a task computes its figures from. The tensors have a row for each case."""

    cases: Sequence[Case]
    expected: Tensor
    actual: Tensor
    usage: PackageUsage
    top_k: int
    # Two of the reference's values are a tie if they differ by at most this fraction of the spread of such values.
    tie_margin: float

    @property
    def is_built_in(self) -> Tensor:
        return torch.tensor([case.line is None for case in self.cases])


class VectorTask(Task):
    """With --length or --static the package takes one length. Otherwise it takes a few, up to --context."""

    default_size, pipeline_tag = 512, "feature-extraction"
    output: ClassVar[str]
    # The inputs after the tokens. Each marks some of them, and has their shape.
    masks: ClassVar[Sequence[str]] = (MASK,)
    # What `answers` gives, as the heading of a column.
    answer: ClassVar[str]
    # Whether the model can be given two texts at once.
    takes_pairs: ClassVar[bool] = False

    @abstractmethod
    def forward(self, model: Any, inputs: dict[str, Tensor], *masks: Tensor) -> Tensor:
        """`[texts, width]`, from the model's keyword arguments and the masks. It is exported, and is the reference."""

    @abstractmethod
    def measures(self, weights: str | None) -> Sequence[Measure]:
        """With their limits: on rounding, or on the loss from the format `weights`."""

    @abstractmethod
    def figures(self, compared: Compared) -> dict[str, Tensor]:
        """For each measure's name, its value in each case."""

    @abstractmethod
    def answers(self, cases: Sequence[Case], vectors: Tensor, usage: PackageUsage) -> list[str]:
        """What each vector means, in a few words."""

    def texts(self, usage: PackageUsage) -> Iterator[Text]:
        """The built-in cases. The gate adds those that fill and pad each length."""
        for query, answers in sample_texts.ANSWERS.items():
            yield from map(Text, (query, *answers))

    def accepted(self, given: Text, label: str) -> Text:
        """A user's text as this task takes it."""
        if given.query is not None and not self.takes_pairs:
            raise InputError(
                f"{label} is a pair, and this model takes one text at a time.",
                "Embed a query by itself, with the name of its prompt if the model has one.",
            )
        return given

    def results(self, vectors: Tensor, usage: PackageUsage) -> Tensor:
        """What `convert embed` gives for the package's outputs."""
        return vectors

    def projection(self, vectors: Tensor, signs: Tensor) -> Tensor:
        """As `Calibration` has it. Here an error matters as much in each of the vector's values."""
        return signs

    def mask_rows(self, encoded: Encoded) -> list[list[int]]:
        """The values of each of `masks`, before padding."""
        return [[1] * len(encoded.ids)]

    def usage_of(self, source: "Source") -> PackageUsage:
        tokenizer, files, pad = source.tokenizer, source.sentence, source.tokenizer.pad_token_id or 0
        usage = PackageUsage(self.lengths, pad if pad < source.config.get_text_config().vocab_size else 0)
        if files:
            usage = dataclasses.replace(
                usage,
                lowercase=files.transformer.do_lower_case,
                prompts={name: text or "" for name, text in files.overall.prompts.items()},
                default_prompt=files.overall.default_prompt_name,
                uses_chat_template="message" in files.transformer.modality_config,
            )
        if self.takes_pairs and not usage.uses_chat_template:
            usage = dataclasses.replace(usage, separator_id=_separator(source), around_pair=_around_pair(tokenizer))
        return usage

    def usage(self, source: "Source") -> dict[str, Any]:
        return dataclasses.asdict(self.usage_of(source))

    @property
    def size_option(self) -> str:  # type: ignore[override]
        # Before iOS 18 only one input may have enumerated shapes, and there are at least two.
        is_fixed = self.settings.length or self.settings.static or self.settings.ios < 18
        return "length" if is_fixed else "context"

    @property
    def compute_units(self) -> str:  # type: ignore[override]
        return (Static if self.settings.static else Task).compute_units

    @property
    def weight_formats(self) -> Sequence[str]:  # type: ignore[override]
        return (Static if self.settings.static else Task).weight_formats

    @property
    def lengths(self) -> tuple[int, ...]:
        doubling = (_SHORTEST << step for step in range(self.size.bit_length()) if self.size_option == "context")
        return *(length for length in doubling if length < self.size), self.size

    @property
    def form(self) -> str:
        listed = ", ".join(map(str, self.lengths))
        return f"{self.name}, {'static, ' * self.settings.static}length{'s' * (len(self.lengths) > 1)} {listed}"

    @property
    def flags(self) -> str:
        return super().flags + " --static" * self.settings.static

    @property
    def interface(self) -> Interface:
        tokens = Input("int32", (1, self.size))
        if len(self.lengths) > 1:
            tokens = Input("int32", (1, (self.lengths[0], self.size)), self.lengths)
        inputs = dict.fromkeys((TOKENS, *self.masks), tokens)
        return Interface({"main": inputs}, self.output, for_neural_engine=self.settings.static)

    def fitted(self, source: "Source") -> Settings:
        if self.settings.last_logits:
            raise InputError(f"--last-logits is for a language model, and {source.location} is not.", "Leave it out.")
        # Reading how the model is used refuses what cannot be converted, before any work is done.
        self.usage_of(source)
        if self.size:
            return super().fitted(source)
        trained = source.sentence and source.sentence.transformer.max_seq_length
        limits = self.default_size, trained or source.tokenizer.model_max_length, source.position_limit
        return self.resized(min(filter(None, limits)))

    def notes(self, requested: Settings) -> tuple[str, ...]:
        notes = [f"The package takes {_one_of(self.lengths)} tokens, padded on the right."]
        if self.settings.length and not (requested.length or requested.static):
            notes.append(f"Several lengths need ios18 or macos15, and the target is {self.settings.target}.")
        return tuple(notes)

    def load(self, source: "Source", **implementations: str) -> Any:
        model = source.load(**implementations)
        # `forward` gets nothing but the model, so the model carries what its files say.
        model.sentence_files, model.separator_id = source.sentence, self.usage_of(source).separator_id
        return model

    def compute(self, model: Any, ids: Tensor, *masks: Tensor) -> Tensor:
        """`forward` on the package's inputs."""
        inputs: dict[str, Any] = {"input_ids": ids.long(), "attention_mask": masks[0].long()}
        accepted = inspect.signature(model.forward).parameters
        if "use_cache" in accepted:
            inputs["use_cache"] = False
        if model.separator_id is not None and "token_type_ids" in accepted:
            # The package finds the second text of a pair itself, so an app need not make token types.
            places = torch.arange(ids.shape[1])
            ends_first = torch.where(ids == model.separator_id, places, self.size).amin(1, keepdim=True)
            inputs["token_type_ids"] = (places > ends_first).long()
        if not getattr(model.config, "trigram_input", False):
            return self.forward(model, inputs, *masks)
        # MobileBERT joins each token's embedding with the next one's, and expects zeros after the last.
        with model.get_input_embeddings().register_forward_hook(lambda _, args, rows: rows * masks[0][..., None]):
            return self.forward(model, inputs, *masks)

    def step(self, model: Any, function: str) -> "Step":
        from convert_cli.export.padded_step import PaddedStep

        return PaddedStep(model, self.compute, self.lengths, len(self.masks), self.settings.static)

    def feed(self, encoded: Encoded, length: int, pad_id: int) -> Feed:
        padding = length - len(encoded.ids)
        masks = (integers([[*row, *[0] * padding]]) for row in self.mask_rows(encoded))
        return {TOKENS: integers([[*encoded.ids, *[pad_id] * padding]]), **dict(zip(self.masks, masks, strict=True))}

    def length_for(self, encoded: Encoded) -> int:
        return next(length for length in self.lengths if length >= len(encoded.ids))

    def first_feed(self, ids: Sequence[int]) -> Feed:
        return self.feed(Encoded(tuple(ids)), len(ids), 0)

    def for_measuring(self, tokens: int) -> Settings:
        return self.resized(tokens) if self.fixed_call_length and self.size > _LONGEST_MEASURED else self.settings

    def calibration(self, source: "Source", text: str | None) -> Calibration:
        usage, length = self.usage_of(source), min(_CALIBRATION_TOKENS, source.position_limit or _CALIBRATION_TOKENS)
        encoder = TextEncoder(source.tokenizer, dataclasses.replace(usage, separator_id=None), None)
        excerpts = calibration_text.excerpts(source.tokenizer, text, _CALIBRATION_TEXTS, 16 * length)
        rows: list[list[int]] = []
        # Each takes the prompt of a built-in case, and is a pair if that is one.
        for excerpt, like in zip(excerpts, itertools.cycle(self.texts(usage))):
            given = Text(excerpt, like.query and excerpt[len(rows) : len(rows) + 40], like.prompt_name)
            ids = encoder.encode(given, "The calibration text", length, cuts=True).ids
            rows.append([*ids[:-1], *itertools.islice(itertools.cycle(ids), length - len(ids)), ids[-1]])
        return Calibration(torch.tensor(rows), self.projection)

    def gate(self, options: GateOptions, progress: Progress) -> "VectorGate":
        from convert_cli.parity.vector_gate import VectorGate

        return VectorGate(self, options, progress)


def _separator(source: "Source") -> int | None:
    """The token that ends the first text of a pair, if the tokenizer gives the second another type."""
    pair = source.tokenizer("a", "b", return_token_type_ids=True)
    ids, types = pair["input_ids"], pair["token_type_ids"]
    is_given = "token_type_ids" in source.tokenizer.model_input_names
    if not is_given or not any(types) or getattr(source.config, "type_vocab_size", 2) < 2:
        return None
    separator = ids[types.index(1) - 1] if 1 in types else -1
    if types != tokenising.types(ids, separator):
        raise InputError(f"The tokenizer of {source.location} gives a pair the token types {types}, unlike BERT's.")
    return separator


def _around_pair(tokenizer: Any) -> tuple[tuple[int, ...], ...]:
    pair = tokenizer("a", "b", return_special_tokens_mask=True)
    ids, own = pair["input_ids"], [at for at, is_added in enumerate(pair["special_tokens_mask"]) if not is_added]
    first = len(tokenizer.encode("a", add_special_tokens=False))
    return tuple(ids[: own[0]]), tuple(ids[own[first - 1] + 1 : own[first]]), tuple(ids[own[-1] + 1 :])


def _one_of(lengths: Sequence[int]) -> str:
    return " or ".join(filter(None, (", ".join(map(str, lengths[:-1])), str(lengths[-1]))))
