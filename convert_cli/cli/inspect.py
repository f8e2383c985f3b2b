"""The options and the output of `convert inspect`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from convert_cli import settings
from convert_cli.cli import console, options
from convert_cli.errors import ConversionError
from convert_cli.jobs import noise
from convert_cli.package import filenames
from convert_cli.report import numbers
from convert_cli.report.text import clipped

if TYPE_CHECKING:
    from convert_cli.jobs.inspect import BundleInspection, Inspection
    from convert_cli.package.features import Feature
    from convert_cli.package.metadata import Metadata

_KINDS_SHOWN = 3

Rows = Iterator[tuple[str, list[str]]]


@click.command()
@options.package
@options.choice(
    "--compute-units",
    settings.COMPUTE_UNITS,
    "On a Mac, what Core ML may plan with: cpu-and-gpu, cpu-only, cpu-and-ne or all. "
    "The default is cpu-and-ne for a static package, and cpu-and-gpu for others.",
)
@options.verbose
def command(package: str, compute_units: str | None, verbose: bool) -> int:
    """Show what a package holds, estimate its memory, and lint it for what Core ML would refuse or miscompute."""
    with noise.libraries(verbose):
        from convert_cli.jobs.inspect import inspect, inspect_bundle

        if filenames.is_core_ai(Path(package)):
            return _show_bundle(inspect_bundle(Path(package), compute_units))
        found = inspect(Path(package), compute_units)
        companions = [inspect(other.path, compute_units) for other in found.bundle.companions.values()]
    rows = [*_contents(found), *_interface(found), *_memory(found), *_computation(found)]
    for other in companions:
        rows.append(("Also in the folder", [f"{other.bundle.path.name}, which the size and memory above include"]))
        rows += (row for row in _contents(other) if row[0] not in ("Model", "Stop ids"))
        rows += [*_interface(other), *_computation(other)]
    console.facts(rows)
    if errors := sum(finding.severity == "error" for one in (found, *companions) for finding in one.findings):
        raise ConversionError(f"The lint found {numbers.counted(errors, 'error')} in {package}.")
    for failure in (one.plan.failure for one in (found, *companions) if one.plan and one.plan.failure):
        raise ConversionError(failure)
    return 0


def _show_bundle(found: "BundleInspection") -> int:
    summary, metadata = found.summary, found.bundle.metadata
    memory = summary.memory(metadata.settings.tokens)
    weights = [
        f"{name}: {numbers.size(sum(sizes))} in {numbers.counted(len(sizes), 'tensor')}"
        for name, sizes in summary.weights.items()
    ]
    rows = [*_conversion(metadata), ("Size", [numbers.size(found.bundle.bytes)]), ("Weights", weights)]
    for title in ("Inputs", "Outputs", "States"):
        rows.append((title, [f"{name}: {feature}" for name, feature in getattr(summary, title.lower()).items()]))
    estimate = [f"an estimated {numbers.size(sum(memory.values()))} with a full context, and activations"]
    rows += [
        ("Prefix reuse", ["yes" if summary.can_rewind else "no: a recurrent state cannot go back"]),
        (
            "Device memory",
            [*estimate, *(f"{numbers.size(size):>10} {name}" for name, size in memory.items()), *found.notes],
        ),
        *((f"Ops in {dtype}", [_most(kinds)]) for dtype, kinds in summary.ops.items()),
        ("Composite ops", [_kinds(summary.composites) or "none"]),
        ("Lint", [f"error: {fault}" for fault in found.faults] or ["no findings"]),
    ]
    console.facts(rows)
    if found.faults:
        raise ConversionError(f"The lint found {numbers.counted(len(found.faults), 'error')} in {found.bundle.path}.")
    return 0


def _conversion(metadata: "Metadata") -> Rows:
    from convert_cli import tasks

    yield "Model", [metadata.model, *([f"revision {metadata.revision}"] if metadata.revision else [])]
    yield "Settings", [str(tasks.of(metadata.settings)), f"by coreml-convert {metadata.version}"]
    yield "Stop ids", [", ".join(map(str, metadata.stop_ids)) or "none"]
    if given := {name: value for name, value in metadata.usage.items() if value not in (None, [], {})}:
        yield (
            "Usage",
            [f"{name}: {clipped(json.dumps(value, ensure_ascii=False), 400)}" for name, value in given.items()],
        )
    if metadata.repairs:
        yield "Precision plan", [f"{repair.module or 'the model'}: {repair.detail}" for repair in metadata.repairs]


def _contents(found: "Inspection") -> Rows:
    bundle = found.bundle
    if found.metadata:
        yield from _conversion(found.metadata)
    size, sizes = numbers.size(bundle.bytes), [package.bytes for package in bundle.all_packages]
    parts = f" in {len(sizes)} packages, the largest {numbers.size(max(sizes))}" if len(sizes) > 1 else ""
    yield "Size", [size + parts]
    if any(units := bundle.compute_units.values()):
        yield "Compute units", [f"{path.name}: {name}" for path, name in zip(bundle.compute_units, units, strict=True)]
    formats = found.memory.formats
    lines = [
        f"{name}: {numbers.size(held.bytes)} in {numbers.counted(held.tensors, 'tensor')}"
        + f", {held.bits:.2f} bits per weight" * (held.bytes != held.decompressed_bytes)
        for name, held in formats.items()
    ]
    if found.memory.is_compressed:
        lines.append(f"{found.memory.bits_per_weight:.2f} bits per weight over all that is stored")
    yield "Weights", lines or ["none"]


def _interface(found: "Inspection") -> Rows:
    whole = found.bundle.whole
    if len(whole.signatures) > 1:
        yield (
            "Functions",
            [", ".join(name + " (default)" * (name == whole.default_function) for name in whole.signatures)],
        )
    for title in ("Inputs", "Outputs", "States"):
        yield title, _each({name: _features(getattr(one, title.lower())) for name, one in whole.signatures.items()})


def _memory(found: "Inspection") -> Rows:
    memory = found.memory
    yield "Cache memory", [numbers.size(memory.states)]
    output = "logits" if "logits" in found.bundle.whole.outputs else "outputs"
    parts = {"weights": memory.weights, "states": memory.states, "activations": memory.activations}
    lines = [f"an estimated {numbers.size(memory.total)} at the largest input"]
    lines += [f"{numbers.size(size):>10} {name}" for name, size in (parts | {output: memory.logits}).items()]
    if memory.decompressed_total > memory.total:
        lines.append(f"{numbers.size(memory.decompressed_total)} if Core ML decompresses the weights as it loads")
    yield "Device memory", lines
    if found.warnings:
        yield "iPhone limits", list(found.warnings)


def _computation(found: "Inspection") -> Rows:
    for precision, functions in found.ops.items():
        named = len(found.bundle.whole.signatures) > 1
        yield f"Ops in {precision}", [f"{name}: " * named + _most(kinds) for name, kinds in functions.items()]
    if found.experts:
        yield (
            "Experts",
            [
                f"{numbers.counted(cost.tokens, 'token')}: gathers {numbers.size(cost.gathered_bytes)} of "
                f"{numbers.size(cost.stored_bytes)} ({numbers.size(cost.peak_bytes)} at once), "
                f"for {cost.work:.2f} times the chosen experts' work"
                for cost in found.experts
            ],
        )
    yield "Neural Engine", _obstacles(found)
    if (plan := found.plan) and not plan.failure:
        subject = f"Core ML's plan for {found.bundle.whole.default_function} on this Mac, with {plan.compute_units}"
        yield "Compute plan", [subject, *(f"{device}: {_most(kinds)}" for device, kinds in plan.ops.items())]
    yield "Lint", [f"{one.severity} ({one.rule}): {one.message}" for one in found.findings] or ["no findings"]


def _obstacles(found: "Inspection") -> list[str]:
    lines = list(found.obstacles.general)
    for function, reasons in found.obstacles.ops.items():
        if count := sum(kinds.total() for kinds in reasons.values()):
            total = sum(functions[function].total() for functions in found.ops.values() if function in functions)
            lines.append(f"{count:,} of the {total:,} ops in {function} are likely to stay off it:")
            lines += [f"- {reason}: {_kinds(kinds)}" for reason, kinds in reasons.items()]
    return lines or ["No known obstacle, which is no promise that Core ML will use it."]


def _each(by_function: Mapping[str, list[str]]) -> list[str]:
    """A line names its function unless all have it."""
    lists = list(by_function.values())
    shared = [line for line in lists[0] if all(line in lines for lines in lists)]
    own = [f"{line} in {name}" for name, lines in by_function.items() for line in lines if line not in shared]
    return own + shared or ["none"]


def _features(features: Mapping[str, "Feature"]) -> list[str]:
    alike = defaultdict(list)
    for name, feature in features.items():
        alike[f"{feature.dtype} {feature.shape_text if feature.ranges else 'shaped by the inputs'}"].append(name)
    return [f"{_some(names)}: {kind}" for kind, names in alike.items()]


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def _most(kinds: Counter[str]) -> str:
    return f"{kinds.total():,} ({_kinds(kinds, _KINDS_SHOWN)}{', ...' * (len(kinds) > _KINDS_SHOWN)})"


def _kinds(kinds: Counter[str], most: int | None = None) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(most))
