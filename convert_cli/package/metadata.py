"""What a package records about itself, in Core ML's user-defined metadata."""

import dataclasses
import json
from dataclasses import dataclass

from convert_cli import __version__
from convert_cli.errors import InputError
from convert_cli.package.reader import Package
from convert_cli.settings import Settings

FORMAT = 1
FORMAT_KEY = "coreml-convert.format"
# swift-transformers fetches the tokenizer of this name unless it is given one.
_NAME_KEY = "co.huggingface.exporters.name"
_PREFIX = "coreml-convert."


@dataclass(frozen=True)
class Metadata:
    model: str
    # A Hub model has a revision. A folder has its path from the package's folder, unless that would be private.
    revision: str | None
    folder: str | None
    fingerprint: str
    settings: Settings
    stop_ids: tuple[int, ...]
    # Each layer's module, and the value of the program that holds its result times `stream_scale`.
    layers: tuple[tuple[str, str | None], ...] = ()
    stream_scale: float = 1.0
    version: str = __version__

    def entries(self) -> dict[str, str]:
        own = {
            "format": str(FORMAT),
            "version": self.version,
            "revision": self.revision,
            "folder": self.folder,
            "fingerprint": self.fingerprint,
            "settings": json.dumps(dataclasses.asdict(self.settings)),
            "context": str(self.settings.tokens),
            "stop_ids": ",".join(map(str, self.stop_ids)),
            "layers": json.dumps(self.layers),
            "stream_scale": repr(self.stream_scale),
        }
        return {_NAME_KEY: self.model} | {_PREFIX + key: value for key, value in own.items() if value is not None}

    @staticmethod
    def of(package: Package) -> "Metadata":
        entries = package.metadata
        own = {key.removeprefix(_PREFIX): value for key, value in entries.items() if key.startswith(_PREFIX)}
        if FORMAT_KEY not in entries:
            raise InputError(f"{package.path} was not made by coreml-convert.", "Convert the model with it first.")
        try:
            if int(own["format"]) > FORMAT:
                raise InputError(f"{package.path} was made by a later coreml-convert.", "Upgrade coreml-convert.")
            return Metadata(
                model=entries[_NAME_KEY],
                revision=own.get("revision"),
                folder=own.get("folder"),
                fingerprint=own["fingerprint"],
                settings=Settings(**json.loads(own["settings"])),
                stop_ids=tuple(int(token) for token in own["stop_ids"].split(",") if token),
                layers=tuple((module, value) for module, value in json.loads(own["layers"])),
                stream_scale=float(own["stream_scale"]),
                version=own["version"],
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The metadata of {package.path} is damaged ({error}).", "Convert it again.") from error
