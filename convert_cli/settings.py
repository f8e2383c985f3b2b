"""What a user can choose about a package and about its gate. Importing this is quick."""

import re
from dataclasses import dataclass, fields, replace
from typing import Annotated

from annotated_types import Ge, Le

from convert_cli.errors import InputError
from convert_cli.images.recipe import Recipe
from convert_cli.validation import OneOf, flag, suggestion, validate

# The iOS that matches each target, and the specification version of its Core ML. From 27 on a target has Core AI.
TARGETS = {
    "ios16": 16, "ios17": 17, "ios18": 18, "ios26": 26, "ios27": 27,
    "macos13": 16, "macos14": 17, "macos15": 18, "macos26": 26, "macos27": 27,
}  # fmt: skip
_SPECIFICATIONS = {16: 7, 17: 8, 18: 9, 26: 10}
PRECISIONS = ("fp16", "fp32")
# The budget of each format, in bits per weight. Without one, no tensor gets more bits than the others.
DEFAULT_BITS = {"int8": None, "int4": 5.0, "lut6": 6.5, "lut4": 4.75}
WEIGHT_FORMATS = tuple(DEFAULT_BITS)
RUNTIMES = ("auto", "simulator", "coreml", "coreai", "coreai-widened")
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


WeightFormat = Annotated[str, OneOf(WEIGHT_FORMATS, "weight format")]
Limit = Annotated[float, Ge(0)] | None
Fraction = Annotated[float, Ge(0), Le(1)] | None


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
    target: Annotated[str, OneOf(TARGETS, "target")] = "ios18"
    precision: Annotated[str, OneOf(PRECISIONS, "precision")] = "fp16"
    # At most one of these is set: the first makes a stateful package, the second a fixed-length one.
    context: Annotated[int, Ge(_SMALLEST_CONTEXT)] | None = None
    length: Annotated[int, Ge(1)] | None = None
    weights: WeightFormat | None = None
    last_logits: bool = False
    static: bool = False
    # In bytes. It makes the output a folder of packages.
    max_size: int | None = None
    # It too makes a folder. An image takes at most `image_tokens`, or else what the model's processor gives it.
    images: bool = False
    image_tokens: Annotated[int, Ge(1)] | None = None
    # These are read from the model's files, and are not options: what the model is for, and how it takes images.
    purpose: str = GENERATION
    image_recipe: Recipe | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_size", _bytes(self.max_size))
        validate(self)
        for name in ("length", "last_logits", "static", "max_size", "images") if self.is_core_ai else ():
            if getattr(self, name):
                raise InputError(
                    f"{flag(name)} is for Core ML, and {self.target} is a Core AI target.",
                    "Leave it out, also from a preset, or give --target ios26 or macos26.",
                )
        if self.is_core_ai and self.purpose != GENERATION:
            raise InputError(
                f"This model is for {self.purpose}, and a Core AI bundle holds one that writes text.",
                "Give --target ios26 or macos26.",
            )
        if self.static and self.precision != "fp16":
            raise InputError("--static makes an fp16 package.", "Leave out fp32. --no-static overrides a preset.")
        if self.images and (self.static or self.length or not self.has_states):
            raise InputError(
                "--images makes a stateful package of flexible shapes.",
                "It needs ios18 or later, and no --length or --static. --no-static overrides a preset.",
            )
        if self.images and self.purpose != GENERATION:
            raise InputError(
                f"--images is for models that write text, and this is for {self.purpose}.", "Leave it out."
            )
        if self.image_tokens and not (self.images or self.image_recipe):
            raise InputError("--image-tokens belongs to --images.", "Give both, or neither.")
        if self.context and self.length:
            raise InputError(
                "--context and --length exclude each other.",
                "Give --context for a stateful package, or --length for a fixed-length one.",
            )

    @property
    def ios(self) -> int:
        return TARGETS[self.target]

    @property
    def is_core_ai(self) -> bool:
        return self.ios >= 27

    @property
    def specification(self) -> int:
        return _SPECIFICATIONS[self.ios]

    @property
    def has_states(self) -> bool:
        """Whether the target has them."""
        return self.ios >= 18

    @property
    def is_folder(self) -> bool:
        """Whether the output is a folder of packages with a manifest."""
        return bool(self.max_size) or self.images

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
    top_k: Annotated[int, Ge(1), Le(64)] = 5
    runtime: Annotated[str, OneOf(RUNTIMES, "runtime")] = "auto"
    compute_units: Annotated[str, OneOf(COMPUTE_UNITS, "compute units")] = "cpu-and-gpu"
    max_kl: Limit = None
    max_abs_diff: Limit = None
    max_drift: Limit = None
    min_top_k_overlap: Fraction = None
    min_argmax_agreement: Fraction = None
    tie_margin: Fraction = None
    max_reply_gap: Fraction = None
    min_cosine: Fraction = None
    min_order: Fraction = None

    def __post_init__(self) -> None:
        validate(self)


def names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]
