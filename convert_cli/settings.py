"""What a user can choose about a package and about its gate. Importing this is quick."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from convert_cli.errors import InputError

# The iOS whose Core ML each target has, and that Core ML's specification version.
TARGETS = {
    "ios16": 16, "ios17": 17, "ios18": 18, "ios26": 26,
    "macos13": 16, "macos14": 17, "macos15": 18, "macos26": 26,
}  # fmt: skip
_SPECIFICATIONS = {16: 7, 17: 8, 18: 9, 26: 10}
PRECISIONS = ("fp16", "fp32")
# The budget of each format, in bits per weight. Without one, no tensor gets more bits than the others.
DEFAULT_BITS = {"int8": None, "int4": 5.0, "lut6": 6.5, "lut4": 4.75}
WEIGHT_FORMATS = tuple(DEFAULT_BITS)
RUNTIMES = ("auto", "simulator", "coreml")
COMPUTE_UNITS = ("cpu-and-gpu", "cpu-only", "cpu-and-ne", "all")

# The purpose of a causal language model. Each other purpose is named by its task.
GENERATION = "generation"

# As --base, it takes the model in a folder as it is, and ignores an adapter beside it.
NO_BASE = "none"

DEFAULT_CONTEXT = 2048
DEFAULT_LENGTH = 128
# The export and the gate go through every position, and a recurrent model has no limit of its own.
MOST_TOKENS = 1 << 20
# swift-transformers refuses a stateful model whose token counts span less.
_SMALLEST_CONTEXT = 3
_SMALLEST_PIECE = 100_000


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."


def _choose(settings: Any, name: str, choices: Iterable[str]) -> None:
    value = getattr(settings, name)
    if not isinstance(value, str) or value.lower() not in choices:
        raise InputError(f"There is no {name.replace('_', ' ')} {value!r}.", suggestion(str(value), choices))
    object.__setattr__(settings, name, value.lower())


def _bound(settings: Any, name: str, kind: Any, least: float, most: float = float("inf")) -> None:
    value = getattr(settings, name)
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most):
        span = f"of at least {least}" if most == float("inf") else f"from {least} to {most}"
        number = "a whole number" if kind is int else "a number"
        raise InputError(
            f"--{name.replace('_', '-')} must be {number} {span}, not {value!r}.",
            "Write it without quotes." * isinstance(value, str),
        )


def _bytes(size: object) -> int | None:
    if size is None:
        return None
    written = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmg])(i?)b?|b?)", str(size).strip().lower())
    count = written and float(written[1]) * (1024 if written[3] else 1000) ** " kmg".index(written[2] or " ")
    if not count or count < _SMALLEST_PIECE:
        raise InputError(f"--max-size must be a size of at least 100kB, not {size!r}.", "Write it as 1GB or 900MiB.")
    return int(count)


@dataclass(frozen=True)
class Settings:
    target: str = "ios18"
    precision: str = "fp16"
    # At most one of these is set: the first makes a stateful package, the second a fixed-length one.
    context: int | None = None
    length: int | None = None
    # One of WEIGHT_FORMATS.
    weights: str | None = None
    last_logits: bool = False
    static: bool = False
    # In bytes. It makes the output a folder of packages.
    max_size: int | None = None
    # What the model is for. It is read from the model's files, and is not an option.
    purpose: str = GENERATION

    def __post_init__(self) -> None:
        _choose(self, "target", TARGETS)
        _choose(self, "precision", PRECISIONS)
        if self.weights is not None:
            _choose(self, "weights", WEIGHT_FORMATS)
        _bound(self, "context", int, _SMALLEST_CONTEXT)
        _bound(self, "length", int, 1)
        object.__setattr__(self, "max_size", _bytes(self.max_size))
        for name in ("last_logits", "static"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if self.static and (self.length or not self.has_states or self.precision != "fp16"):
            raise InputError(
                "--static makes a stateful fp16 package.",
                "It needs ios18 or later, and no --length or fp32. --no-static overrides a preset.",
            )
        if self.context and self.length:
            raise InputError(
                "--context and --length exclude each other.",
                "Give --context for a stateful package, or --length for a fixed-length one.",
            )

    @property
    def ios(self) -> int:
        return TARGETS[self.target]

    @property
    def specification(self) -> int:
        return _SPECIFICATIONS[self.ios]

    @property
    def has_states(self) -> bool:
        """Whether the target has them."""
        return self.ios >= 18

    @property
    def tokens(self) -> int:
        """The most that the package holds."""
        return self.context or self.length or 0

    @property
    def size_flag(self) -> str:
        return f"--context {self.context}" if self.context else f"--length {self.length}"

    @property
    def variant(self) -> str:
        return self.precision if self.weights is None else self.weights + "+fp32" * (self.precision == "fp32")

    def __str__(self) -> str:
        kind = "static" if self.static else "stateful"
        form = f"{kind}, context {self.context}" if self.context else f"fixed length {self.length}"
        return f"{self.variant}, {form}{', last logits' * self.last_logits}, {self.target}"

    def as_variant(self, name: str) -> "Settings":
        if name in WEIGHT_FORMATS:
            return replace(self, precision="fp16", weights=name)
        if name not in PRECISIONS:
            raise InputError(f"There is no variant {name!r}.", suggestion(name, PRECISIONS + WEIGHT_FORMATS))
        return replace(self, precision=name, weights=None)


@dataclass(frozen=True)
class GateOptions:
    """A limit that is None takes the default for the kind of package."""

    prompts: str | None = None
    top_k: int = 5
    runtime: str = "auto"
    compute_units: str = "cpu-and-gpu"
    max_kl: float | None = None
    max_abs_diff: float | None = None
    max_drift: float | None = None
    min_top_k_overlap: float | None = None
    min_argmax_agreement: float | None = None
    tie_margin: float | None = None
    max_reply_gap: float | None = None

    def __post_init__(self) -> None:
        _choose(self, "runtime", RUNTIMES)
        _choose(self, "compute_units", COMPUTE_UNITS)
        _bound(self, "top_k", int, 1, 64)
        for name in ("max_kl", "max_abs_diff", "max_drift"):
            _bound(self, name, int | float, 0)
        for name in ("min_top_k_overlap", "min_argmax_agreement", "tie_margin", "max_reply_gap"):
            _bound(self, name, int | float, 0, 1)


def names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]
