"""What every task provides. A task imports its step and its gate only when asked, so that importing it stays quick."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from convert_cli.calls import Feed
from convert_cli.errors import InputError
from convert_cli.interface import Interface
from convert_cli.progress import Progress
from convert_cli.settings import WEIGHT_FORMATS, GateOptions, Settings

if TYPE_CHECKING:
    from convert_cli.export.step import Step
    from convert_cli.parity.gate import Gate
    from convert_cli.source.model import Source

# swift-transformers looks for this name.
TOKENS = "inputIds"


@dataclasses.dataclass(frozen=True)
class Calibration:
    # `[sequences, length]`, without padding.
    ids: Tensor
    # From an output and random signs of its shape: a random direction that is as long as an error along it matters.
    projection: Callable[[Tensor, Tensor], Tensor]


class Task(ABC):
    # What a manifest calls it.
    name: ClassVar[str]
    # What the model is for. The forms of one purpose are told apart by `applies`.
    purpose: ClassVar[str]
    # The option that says how many tokens the package holds, and its default.
    size_option: ClassVar[str]
    default_size: ClassVar[int]
    # What the Hub files such a model under.
    pipeline_tag: ClassVar[str] = "text-generation"
    # Whether its output is fp16 even in an fp32 package.
    has_fp16_output: ClassVar[bool] = False
    # What suits the processor that it is meant for.
    compute_units: ClassVar[str] = "cpu-and-gpu"
    weight_formats: ClassVar[Sequence[str]] = WEIGHT_FORMATS
    # A package that takes no text has its ranges measured on `sample_feed` alone.
    takes_text: ClassVar[bool] = True

    def __init__(self, settings: Settings) -> None:
        self.settings, self.size = settings, settings.tokens

    @staticmethod
    def recognises(source: "Source") -> bool:
        """Whether the model's own files say that it has this purpose."""
        return False

    @staticmethod
    def applies(settings: Settings) -> bool:
        """Whether the settings ask for this form."""
        return True

    @property
    @abstractmethod
    def interface(self) -> Interface: ...

    @abstractmethod
    def step(self, model: Any, function: str) -> "Step":
        """The module that is exported as one of the interface's functions."""

    @abstractmethod
    def first_feed(self, ids: Sequence[int]) -> Feed:
        """The inputs of a call of the default function that starts a text. Ranges are measured on such calls."""

    @abstractmethod
    def gate(self, options: GateOptions, progress: Progress) -> "Gate[Any, Any]":
        """What supplies the probes, the reference and the metric for such a package."""

    @property
    def companions(self) -> Mapping[str, Settings]:
        """The packages of other tasks that go in this one's folder, by their names there."""
        return {}

    def sample_feed(self, companions: Sequence[np.ndarray]) -> Feed | None:
        """A call to measure ranges on, besides text. It gets the output of each companion for its own such call."""
        return None

    def calibration(self, source: "Source", text: str | None) -> Calibration | None:
        """What compression is fitted to, given any text of the user's. None is a language model's next tokens."""
        return None

    def load(self, source: "Source", **implementations: str) -> Any:
        """The model that `step` takes."""
        return source.load(**implementations)

    def __str__(self) -> str:
        return f"{self.settings.variant}, {self.form}, {self.settings.target}"

    @property
    def form(self) -> str:
        """A few words for the user."""
        return f"{self.name}, {self.size_option} {self.size}"

    @property
    def has_states(self) -> bool:
        return self.interface.cache is not None

    @property
    def flags(self) -> str:
        """The options that the probes depend on. A saved reference holds this text, so it must not change."""
        return f"--{self.size_option} {self.size}"

    def resized(self, tokens: int) -> Settings:
        sizes: dict[str, Any] = {"context": None, "length": None, self.size_option: tokens}
        return dataclasses.replace(self.settings, **sizes)

    def fitted(self, source: "Source") -> Settings:
        """The settings with a size that the model has positions for."""
        positions = source.position_limit
        if positions and self.size > positions:
            raise InputError(
                f"{self.settings.size_flag} is past the model's {positions} positions.", f"Give at most {positions}."
            )
        return self.resized(self.size or min(self.default_size, positions or self.default_size))

    def usage(self, source: "Source") -> dict[str, Any]:
        """What an app must know to use the package, as JSON. It is stored in the package's metadata."""
        return {}

    def notes(self, requested: Settings) -> tuple[str, ...]:
        """What the user should know about how the package differs from what was asked for."""
        return ()

    def for_measuring(self, tokens: int) -> Settings:
        """The settings of the export on which to measure so many tokens. A large fixed shape would be slow to run."""
        return self.settings

    @property
    def fixed_call_length(self) -> int | None:
        """How many tokens the default function takes, unless it takes any number. They are its first input."""
        tokens, *_ = self.interface.functions[self.interface.default_function].values()
        return tokens.shape[-1] if isinstance(tokens.shape[-1], int) else None


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int32)
