"""Opens the output of a conversion, which is one package or a folder of packages that run one after another."""

import dataclasses
import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from convert_cli import tasks
from convert_cli.errors import InputError
from convert_cli.package import filenames, manifest, names, placement
from convert_cli.package.features import Feature, Signature
from convert_cli.package.metadata import Metadata
from convert_cli.package.program import Block, Function, Value
from convert_cli.package.reader import Package

_AGAIN = "Convert the model again."


@dataclass(frozen=True)
class Bundle:
    path: Path
    packages: tuple[Package, ...]

    @staticmethod
    def open(path: Path) -> "Bundle":
        packages = tuple(map(Package.open, manifest.parts(path) if filenames.is_split(path) else [path]))
        if any(package.metadata != packages[0].metadata for package in packages):
            raise InputError(f"The packages in {path} come from different conversions.", _AGAIN)
        return Bundle(path, packages)

    @property
    def bytes(self) -> int:
        return sum(package.bytes for package in self.all_packages)

    @property
    def all_packages(self) -> tuple[Package, ...]:
        """With those of its companions."""
        return *self.packages, *(package for other in self.companions.values() for package in other.packages)

    @cached_property
    def companions(self) -> dict[str, "Bundle"]:
        """What else the folder's task needs, such as an image encoder, by its name in the folder."""
        wanted = tasks.of(self.metadata.settings).companions if filenames.is_split(self.path) else {}
        found = {name: Bundle.open(self.path / name) for name in wanted}
        for name, companion in found.items():
            if (companion.metadata.fingerprint, companion.metadata.settings) != (
                self.metadata.fingerprint,
                wanted[name],
            ):
                raise InputError(f"{companion.path} comes from another conversion than its folder.", _AGAIN)
        return found

    @cached_property
    def compute_units(self) -> dict[Path, str | None]:
        """What the manifest gives each package, by its path."""
        return manifest.parts(self.path) if filenames.is_split(self.path) else {self.path: None}

    def units_for(self, package: Package, chosen: str) -> str:
        """A package that the manifest gives to the CPU stays there, whatever is chosen for the others."""
        return placement.CPU if self.compute_units[package.path] == placement.CPU else chosen

    @cached_property
    def metadata(self) -> Metadata:
        metadata = Metadata.of(self.packages[0])
        if metadata.settings.is_folder and not filenames.is_split(self.path):
            raise InputError(f"{self.path} is one part of a split model.", "Give the folder that holds its manifest.")
        return metadata

    @cached_property
    def whole(self) -> Package:
        """The packages as one program, in which each output is joined to the later inputs of its name."""
        first = self.packages[0]
        if len(self.packages) == 1:
            return first
        # Joining rewires the ops, so it works on copies.
        copies = [Package.open(package.path) for package in self.packages]
        functions, signatures = {}, {}
        for name in first.signatures:
            functions[name], signatures[name] = _join(copies, name)
        return dataclasses.replace(first, path=self.path, bytes=self.bytes, functions=functions, signatures=signatures)


def _join(packages: list[Package], name: str) -> tuple[Function, Signature]:
    known: dict[str, Value] = {}
    inputs: list[Value] = []
    features: dict[str, Feature] = {}
    outputs: dict[str, Feature] = {}
    for package in packages:
        body, signature = package.function(name).body, package.signatures[name]
        for value in body.inputs:
            if value.name not in known and (value.name in signature.states or not names.is_internal(value.name)):
                inputs.append(known.setdefault(value.name, value))
                features[value.name] = (signature.inputs | signature.states)[value.name]
            if value.name not in known or known[value.name].type != value.type:
                raise InputError(f"{package.path} takes {value.name}, which no earlier package gives.", _AGAIN)
        joined = {value: known[value.name] for value in body.inputs}
        for op in body.walk():
            op.inputs = {key: tuple(joined.get(value, value) for value in given) for key, given in op.inputs.items()}
        known |= {value.name: value for value in body.outputs}
        outputs |= {key: feature for key, feature in signature.outputs.items() if not names.is_internal(key)}
    if any(map(names.is_internal, signature.outputs)):
        raise InputError(f"{package.path} is the last package, and gives no logits.", _AGAIN)
    bodies = [package.function(name).body for package in packages]
    constants, ops = (tuple(itertools.chain(*(getattr(one, part) for one in bodies))) for part in ("constants", "ops"))
    given = {key: feature for key, feature in features.items() if known[key].type.kind != "state"}
    states = {key: feature for key, feature in features.items() if key not in given}
    body = Block(tuple(inputs), constants, ops, tuple(known[key] for key in outputs))
    return dataclasses.replace(package.function(name), body=body), Signature(given, outputs, states)
