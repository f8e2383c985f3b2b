"""What a conversion wrote, opened: one package, or a folder of them that run in a row."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from convert_cli.errors import InputError
from convert_cli.package import layout, manifest
from convert_cli.package.features import Feature, Signature
from convert_cli.package.metadata import Metadata
from convert_cli.package.program import Block, Function, Op, Value
from convert_cli.package.reader import Package

_FROM_THE_APP = ("inputIds", "attentionMask", "causalMask", "position", "tokenCount")
_AGAIN = "Convert the model again."


@dataclass(frozen=True)
class Bundle:
    path: Path
    packages: tuple[Package, ...]

    @staticmethod
    def open(path: Path) -> "Bundle":
        packages = tuple(map(Package.open, manifest.parts(path) if layout.is_split(path) else [path]))
        if any(package.metadata != packages[0].metadata for package in packages):
            raise InputError(f"The packages in {path} come from different conversions.", _AGAIN)
        return Bundle(path, packages)

    @property
    def bytes(self) -> int:
        return sum(package.bytes for package in self.packages)

    @cached_property
    def metadata(self) -> Metadata:
        metadata = Metadata.of(self.packages[0])
        if metadata.settings.max_size and not layout.is_split(self.path):
            raise InputError(f"{self.path} is one part of a split model.", "Give the folder that holds its manifest.")
        return metadata

    @cached_property
    def whole(self) -> Package:
        """The packages as one program, in which each output is joined to the later inputs of its name."""
        first = self.packages[0]
        if len(self.packages) == 1:
            return first
        linked = {name: self._link(name) for name in first.signatures}
        functions, signatures = ({name: pair[side] for name, pair in linked.items()} for side in (0, 1))
        return dataclasses.replace(first, path=self.path, bytes=self.bytes, functions=functions, signatures=signatures)  # type: ignore[arg-type]

    def _link(self, name: str) -> tuple[Function, Signature]:
        known: dict[str, Value] = {}
        inputs: list[Value] = []
        constants: list[Value] = []
        ops: list[Op] = []
        features: dict[str, Feature] = {}
        states: dict[str, Feature] = {}
        for package in self.packages:
            function = package.function(name)
            body, signature = function.body, package.signatures[name]
            for value in body.inputs:
                if value.name in known:
                    ops.append(Op("identity", {"x": (known[value.name],)}, (value,)))
                    continue
                if value.name not in (*signature.states, *_FROM_THE_APP):
                    raise InputError(f"{package.path} takes {value.name}, which no earlier package gives.", _AGAIN)
                inputs.append(known.setdefault(value.name, value))
                features |= {value.name: signature.inputs[value.name]} if value.name in signature.inputs else {}
            states |= signature.states
            constants += body.constants
            ops += body.ops
            known |= {value.name: value for value in body.outputs}
        if "logits" not in signature.outputs:
            raise InputError(f"The last package in {self.path} gives no logits.", _AGAIN)
        block = Block(tuple(inputs), tuple(constants), tuple(ops), body.outputs)
        return Function(name, function.opset, block), Signature(features, signature.outputs, states)
