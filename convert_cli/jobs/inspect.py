"""`convert inspect PACKAGE`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from convert_cli.package.lint import Finding
from convert_cli.package.metadata import FORMAT_KEY, Metadata
from convert_cli.package.program import Op
from convert_cli.package.reader import Package
from convert_cli.runtime.lint import lint


@dataclass(frozen=True)
class Inspection:
    package: Package
    # None for a package from another converter.
    metadata: Metadata | None
    state_bytes: int
    # By the type that they compute in, and then by kind. Constants are not counted.
    ops: dict[str, Counter[str]]
    findings: list[Finding]


def inspect(path: Path) -> Inspection:
    package = Package.open(path)
    body = package.function().body
    ops: dict[str, Counter[str]] = {}
    for op in body.walk():
        if not op.is_constexpr:
            ops.setdefault(_precision(op), Counter())[op.type] += 1
    return Inspection(
        package,
        Metadata.of(package) if FORMAT_KEY in package.metadata else None,
        sum(value.type.bytes for value in body.inputs if value.type.kind == "state"),
        dict(sorted(ops.items(), key=lambda entry: -entry[1].total())),
        lint(package, read_weights=True),
    )


def _precision(op: Op) -> str:
    return (op.outputs or op.uses())[0].type.dtype
