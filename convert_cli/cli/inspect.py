from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from convert_cli.cli import console, options
from convert_cli.errors import ConversionError
from convert_cli.jobs import noise
from convert_cli.report import numbers

if TYPE_CHECKING:
    from convert_cli.jobs.inspect import Inspection

_KINDS_SHOWN = 5


@click.command()
@options.package
@options.verbose
def command(package: str, verbose: bool) -> int:
    """Show what a package holds, and lint it for what Core ML would refuse or miscompute."""
    with noise.libraries(verbose):
        from convert_cli.jobs.inspect import inspect

        found = inspect(Path(package))
    console.facts(_facts(found))
    if errors := sum(finding.severity == "error" for finding in found.findings):
        raise ConversionError(f"The lint found {errors} error{'s' * (errors > 1)} in {package}.")
    return 0


def _facts(found: "Inspection") -> Iterator[tuple[str, list[str]]]:
    package, metadata = found.package, found.metadata
    if metadata:
        yield "Model", [metadata.model, *([f"revision {metadata.revision}"] if metadata.revision else [])]
        yield "Settings", [f"{metadata.settings}, by coreml-convert {metadata.version}"]
        yield "Stop ids", [", ".join(map(str, metadata.stop_ids)) or "none"]
    yield "Size", [numbers.size(package.bytes)]
    for title, features in (("Inputs", package.inputs), ("Outputs", package.outputs), ("States", package.states)):
        alike = defaultdict(list)
        for feature in features.values():
            alike[f"{feature.dtype} {feature.shape_text if feature.ranges else 'shaped by the inputs'}"].append(
                feature.name
            )
        yield title, [f"{_some(names)}: {kind}" for kind, names in alike.items()] or ["none"]
    yield "Cache memory", [numbers.size(found.state_bytes)]
    for precision, kinds in found.ops.items():
        common = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(_KINDS_SHOWN))
        yield f"Ops in {precision}", [f"{kinds.total():,} ({common}{', ...' * (len(kinds) > _KINDS_SHOWN)})"]
    yield "Lint", [f"{one.severity} ({one.rule}): {one.message}" for one in found.findings] or ["no findings"]


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2} more"
