"""What a package records about itself, in Core ML's user-defined metadata."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from convert_cli.errors import InputError
from convert_cli.package import metadata_schema as schema
from convert_cli.package.reader import Package
from convert_cli.repairs import Repair
from convert_cli.settings import Settings, names
from convert_cli.version import __version__

FORMAT_KEY = schema.PREFIX + "format"


@dataclass(frozen=True)
class Credits:
    """From the model's card. What the card does not say is empty."""

    # The Hub's `license`, and for a licence that is not on its list `license_name` and `license_link`.
    licence: Mapping[str, str] = field(default_factory=dict)
    author: str = ""
    summary: str = ""

    @property
    def licence_name(self) -> str:
        return self.licence.get("license_name") or self.licence.get("license", "")


@dataclass(frozen=True)
class Origin:
    """How a compressed weight was made from a parameter of the model. The steps are listed in the order taken."""

    # The weight's name in the default function, and the parameter's path in the model.
    value: str
    parameter: str
    # Whether the last two axes were swapped, and whether the mean row was then subtracted from every row.
    transposed: bool = False
    centred: bool = False
    # A large table is split by rows, and the precision plan may multiply a weight by a power of two.
    first_row: int = 0
    scale: float = 1.0
    # The change of basis that came before any split. `source.bases.Basis` says what each step does. The gain is the
    # parameter at this path, plus the offset.
    gain: str = ""
    gain_offset: float = 0.0
    whitened: bool = False
    rotated_columns: int = 0
    rotated_rows: bool = False


@dataclass(frozen=True)
class Metadata:
    model: str
    # A Hub model has a revision. A folder has its path from the package's folder, unless that would be private.
    revision: str | None
    folder: str | None
    fingerprint: str
    settings: Settings
    stop_ids: tuple[int, ...]
    # For each layer's path, in order, the value in each function that holds the layer's result times `stream_scale`.
    layers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For each compressed weight's path, its distance from the checkpoint's weight, relative to that weight's norm.
    weight_errors: Mapping[str, float] = field(default_factory=dict)
    # The origins of the same weights. Format 1 has none, and `parity/format_1_origins.py` makes up for that.
    weight_origins: Mapping[str, Origin] = field(default_factory=dict)
    stream_scale: float = 1.0
    # Whether those results are also rotated, by `source.bases.rotate`.
    stream_is_rotated: bool = False
    # The modules that choose a mixture's experts. Where they are not known, the whole model stands for them.
    routers: tuple[str, ...] = ("",)
    version: str = __version__
    # How the model was opened, besides its name and revision.
    source_options: Mapping[str, str] = field(default_factory=dict)
    # What the precision plan changed so that the model fits fp16.
    repairs: tuple[Repair, ...] = ()
    # A finer fingerprint of the model, and digests of what its tokenizer does. Format 1 has neither.
    weights_digest: str | None = None
    tokenizer: Mapping[str, str] = field(default_factory=dict)
    # All else that shaped the package: the options of calibration and compression, and transformers' version.
    recipe: Mapping[str, Any] = field(default_factory=dict)
    credits: Credits = field(default_factory=Credits)
    # What the task tells apps about using the package.
    usage: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shifts_logits(self) -> bool:
        """Whether the logits differ from PyTorch's by a constant at each position."""
        return any(repair.kind == "shift logits" for repair in self.repairs)

    def entries(self) -> dict[str, str]:
        """The record holds everything. The other entries repeat parts of it for apps and people."""
        record = schema.Record.model_validate(dataclasses.asdict(self))
        own = {
            "format": str(schema.FORMAT),
            "version": self.version,
            "revision": self.revision,
            "folder": self.folder,
            "settings": record.settings.model_dump_json(),
            "context": str(self.settings.tokens),
            "stop_ids": ",".join(map(str, self.stop_ids)),
            "usage": json.dumps(self.usage) if self.usage else None,
        }
        repeated = {schema.PREFIX + key: value for key, value in own.items() if value is not None}
        return repeated | {schema.NAME_KEY: self.model, schema.RECORD_KEY: record.model_dump_json()}

    @staticmethod
    def of(package: Package) -> "Metadata":
        return Metadata.from_entries(package.metadata, package.path)

    @staticmethod
    def from_entries(entries: Mapping[str, str], path: Path) -> "Metadata":
        if FORMAT_KEY not in entries:
            raise InputError(f"{path} was not made by coreml-convert.", "Convert the model with it first.")
        maker = f"coreml-convert {entries.get(schema.PREFIX + 'version', 'of an unknown version')}"
        try:
            if (format := int(entries[FORMAT_KEY])) <= schema.FORMAT:
                record = schema.read(entries, format)
                return _known(
                    Metadata,
                    record,
                    settings=_known(Settings, record.settings),
                    repairs=tuple(_known(Repair, repair) for repair in record.repairs),
                    weight_origins={path: _known(Origin, origin) for path, origin in record.weight_origins.items()},
                    credits=_known(Credits, record.credits),
                )
        except InputError as error:
            raise InputError(
                f"{path} was made by {maker}, with a setting that this version lacks. {error.cause}",
                "Upgrade coreml-convert.",
            ) from error
        except (KeyError, ValueError) as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else error
            raise InputError(f"The metadata of {path} is damaged ({where}).", "Convert it again.") from error
        raise InputError(
            f"{path} has format {format}, from {maker}, and this version reads up to format {schema.FORMAT}.",
            "Upgrade coreml-convert.",
        )


def _known(kind: type, stored: BaseModel, **built: Any) -> Any:
    """An instance of `kind` from those of the stored fields that it has."""
    return kind(**{name: value for name, value in stored if name in names(kind)} | built)
