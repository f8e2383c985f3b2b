"""Opens a saved .mlpackage: checks that it is whole, and reads everything but its weights."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coremltools.proto import Model_pb2
from google.protobuf.message import DecodeError

from convert_cli.errors import InputError
from convert_cli.package.blob_reader import WeightFile
from convert_cli.package.features import Feature, Signature
from convert_cli.package.program import OPSETS, Function, decode_functions

_MODEL_FOLDER = "@model_path/"


@dataclass(frozen=True, eq=False)
class Package:
    """`inputs`, `outputs` and `states` are those of the default function; `signatures` has every function's."""

    path: Path
    spec: Any
    bytes: int
    functions: dict[str, Function]
    signatures: dict[str, Signature]
    default_function: str

    @classmethod
    def open(cls, path: Path) -> "Package":
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Give the path of a .mlpackage folder.")
        if not (path / "Manifest.json").is_file():
            raise InputError(
                f"{path} is not a Core ML package: it has no Manifest.json.", "Give the path of a .mlpackage folder."
            )
        try:
            return cls._read(path)
        except InputError as error:
            next_step = error.next_step or "Copy or convert it again."
            raise InputError(f"{path} cannot be read: {error.cause}.", next_step) from error
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error}.", "Check the permissions of its files.") from error

    @classmethod
    def _read(cls, path: Path) -> "Package":
        root = path.resolve()
        model_file = _model_file(root)
        spec = _parse(model_file)

        @functools.cache
        def open_weights(name: str) -> WeightFile:
            return WeightFile(_file_within(root, model_file.parent, name.removeprefix(_MODEL_FOLDER)))

        functions = decode_functions(spec.mlProgram, open_weights)
        described = {function.name: function for function in spec.description.functions} or {"main": spec.description}
        signatures = {name: Signature.decode(description) for name, description in described.items()}
        default = spec.description.defaultFunctionName or "main"
        for name in sorted({default, *signatures}):
            if name not in functions or name not in signatures:
                raise InputError(f"it lacks the function {name}")
            _match(signatures[name], functions[name])
        size = sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
        return cls(path, spec, size, functions, signatures, default)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(sorted(self.spec.description.metadata.userDefined.items()))

    @property
    def ios(self) -> int:
        """The oldest iOS that loads it."""
        version = self.spec.specificationVersion
        return next((ios for opset, ios in OPSETS.items() if version <= _specification(opset)), max(OPSETS.values()))

    @property
    def inputs(self) -> dict[str, Feature]:
        return self.signatures[self.default_function].inputs

    @property
    def outputs(self) -> dict[str, Feature]:
        return self.signatures[self.default_function].outputs

    @property
    def states(self) -> dict[str, Feature]:
        return self.signatures[self.default_function].states

    def function(self, name: str | None = None) -> Function:
        name = name or self.default_function
        if name not in self.signatures:
            raise InputError(f"{self.path} has no function {name}.", f"It has {', '.join(self.signatures)}.")
        return self.functions[name]


def _specification(opset: str) -> int:
    """The opset CoreML5 came with version 6 of the specification, and the two have gone up together since."""
    return int(opset.removeprefix("CoreML")) + 1


def _model_file(root: Path) -> Path:
    try:
        manifest = json.loads(_file_within(root, root, "Manifest.json").read_bytes())
        name = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
        return _file_within(root, root / "Data", name)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError("its Manifest.json is damaged") from error


def _file_within(root: Path, folder: Path, name: str) -> Path:
    try:
        file = (folder / name).resolve()
    except (RuntimeError, ValueError) as error:  # a loop of links, or a null character
        raise InputError(f"the path {name!r} leads nowhere") from error
    if not file.is_relative_to(root):
        raise InputError(f"{name} points outside the package", "Copy the package with its files in place of any links.")
    if not file.is_file():
        raise InputError(f"{name} is missing")
    return file


def _parse(file: Path) -> Any:
    data = file.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{file.name} is a Git LFS pointer, not the model", "Run `git lfs pull` in that folder.")
    try:
        spec = Model_pb2.Model.FromString(data)
    except DecodeError as error:
        raise InputError(f"{file.name} is damaged or cut short") from error
    kind = spec.WhichOneof("Type")
    if kind is None:
        raise InputError(f"{file.name} is damaged or cut short")
    if kind != "mlProgram":
        raise InputError(f"it holds a {kind}, not an ML program", "Only ML programs are read.")
    return spec


def _match(signature: Signature, function: Function) -> None:
    body = function.body
    for role, described, values in (
        ("inputs", signature.inputs, [value for value in body.inputs if value.type.kind != "state"]),
        ("states", signature.states, [value for value in body.inputs if value.type.kind == "state"]),
        ("outputs", signature.outputs, list(body.outputs)),
    ):
        if odd := described.keys() ^ {value.name for value in values}:
            raise InputError(f"its description and its program disagree on the {role} {', '.join(sorted(odd))}")
