"""The user's options for compression, and their checks. It imports nothing heavy, so mistakes are refused quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Le, MinLen

from convert_cli.errors import InputError
from convert_cli.settings import DEFAULT_BITS, TARGETS, WEIGHT_FORMATS, WeightFormat
from convert_cli.textfile import read_text
from convert_cli.validation import OneOf, validate

# A tensor in this format stays in the package's own precision.
UNCOMPRESSED = "fp16"
NO_CALIBRATION = "none"

CODE_BITS = {"int8": 8, "int4": 4, "lut6": 6, "lut4": 4}
# The mean KL that the gate lets compression to each format cost: with calibration, and without.
_MOST_LOSS = {"int8": (0.02, 0.02), "lut6": (0.03, 0.05), "int4": (0.15, 0.25), "lut4": (0.2, 0.25)}
# For these formats the graph is rewritten first. int8 loses too little to need that.
ROTATED_FORMATS = ("int4", "lut6", "lut4")
_FIRST_IOS = {"int4": 18}

MOST_CALIBRATION_BYTES = 16 << 20
LEAST_CALIBRATION_TOKENS = 1024

_Text = Annotated[str, MinLen(1)]
_TensorFormat = Annotated[str, OneOf((*WEIGHT_FORMATS, UNCOMPRESSED), "weight format")]


@dataclass(frozen=True)
class Compression:
    weights: WeightFormat
    # A text file, "none", or None for text that the model writes itself.
    calibration: _Text | None = None
    # The budget, in average bits per weight with scales and palettes.
    bits: Annotated[float, Le(16)] | None = None
    # Globs on a weight's path, each with a format or "fp16". The last one that matches wins.
    tensor_formats: tuple[tuple[_Text, _TensorFormat], ...] = ()

    def __post_init__(self) -> None:
        validate(self)
        if self.bits is not None and self.bits < (least := CODE_BITS[self.weights]):
            raise InputError(f"--bits must be at least {least} for {self.weights}, not {self.bits:g}.")

    @property
    def budget(self) -> float | None:
        return DEFAULT_BITS[self.weights] if self.bits is None else self.bits

    @property
    def is_calibrated(self) -> bool:
        return self.weights != "int8" if self.calibration is None else self.calibration != NO_CALIBRATION


def most_loss(weights: str, is_calibrated: bool) -> float:
    return _MOST_LOSS[weights][not is_calibrated]


def check_target(compression: Compression, ios: int) -> None:
    for name in (compression.weights, *(name for _, name in compression.tensor_formats)):
        if ios < (first := _FIRST_IOS.get(name, 0)):
            targets = " or ".join(target for target, version in TARGETS.items() if version == first)
            others = ", ".join(other for other in WEIGHT_FORMATS if _FIRST_IOS.get(other, 0) <= ios)
            raise InputError(
                f"Core ML has {name} weights only from iOS {first}.", f"Give --target {targets}, or one of {others}."
            )


def read_calibration(name: str | None) -> str | None:
    """The user's text, if a file is named."""
    return None if name in (None, NO_CALIBRATION) else read_text(Path(str(name)), MOST_CALIBRATION_BYTES)


def check_length(compression: Compression, text: str) -> None:
    """A quick refusal, before the text is tokenised: no token is shorter than a byte."""
    if len(text.strip().encode()) < LEAST_CALIBRATION_TOKENS:
        raise too_short(str(compression.calibration))


def too_short(name: str) -> InputError:
    return InputError(
        f"{name} is too short to calibrate on.",
        f"Give at least {LEAST_CALIBRATION_TOKENS} tokens of text, or leave --calibration out.",
    )
