"""`convert inspect PACKAGE`: gathers what a package holds, how it fits a device, and what the lint finds."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from convert_cli import backends, tasks
from convert_cli.device import compute_plan, fit, memory, neural_engine
from convert_cli.device.expert_work import ExpertCost, expert_costs
from convert_cli.errors import ConversionError, InputError
from convert_cli.lint.pipeline import lint
from convert_cli.lint.rules import Finding
from convert_cli.package.bundle import Bundle
from convert_cli.package.metadata import FORMAT_KEY, Metadata
from convert_cli.package.program import Function, Op
from convert_cli.package.saved import Saved
from convert_cli.settings import GateOptions

if TYPE_CHECKING:
    from convert_cli.coreai.summary import Summary


@dataclass(frozen=True)
class ComputePlan:
    compute_units: str
    # By device, and then by kind.
    ops: dict[str, Counter[str]]
    # Why Core ML gave none.
    failure: str | None = None


@dataclass(frozen=True)
class Inspection:
    bundle: Bundle
    # None for a package from another converter.
    metadata: Metadata | None
    memory: memory.Estimate
    # The iPhone's limits that it is past.
    warnings: tuple[str, ...]
    # By the type that they compute in, then by function, then by kind. Constants are not counted.
    ops: dict[str, dict[str, Counter[str]]]
    experts: list[ExpertCost]
    obstacles: neural_engine.Obstacles
    # None where there is no Core ML to ask.
    plan: ComputePlan | None
    findings: list[Finding]


@dataclass(frozen=True)
class BundleInspection:
    """Of a Core AI bundle."""

    bundle: Saved
    summary: "Summary"
    notes: tuple[str, ...]
    faults: list[str]


def inspect_bundle(path: Path, compute_units: str | None = None) -> BundleInspection:
    backend = backends.at(path)
    from convert_cli.coreai import contract, summary

    if compute_units:
        raise InputError("--compute-units asks Core ML for its plan, and this is a Core AI bundle.", "Leave it out.")
    found = summary.summarise(bundle := backend.open(path))
    faults = [*contract.faults(bundle, found), *contract.faults_of_files(bundle)]
    return BundleInspection(bundle, found, backend.notes(bundle)[1:], faults)


def inspect(path: Path, compute_units: str | None = None) -> Inspection:
    chosen = None if compute_units is None else GateOptions(compute_units=compute_units).compute_units
    bundle = Bundle.open(path)
    whole = bundle.whole
    has_plan = compute_plan.is_available(whole.ios)
    if chosen and not has_plan:
        raise InputError(
            "--compute-units asks Core ML for its plan, which needs a Mac that can run this package.", "Leave it out."
        )
    metadata = Metadata.of(whole) if FORMAT_KEY in whole.metadata else None
    estimate, largest = memory.estimate(bundle), max(package.bytes for package in bundle.all_packages)
    usual = tasks.of(metadata.settings).compute_units if metadata else GateOptions().compute_units
    return Inspection(
        bundle,
        metadata,
        estimate,
        fit.warnings(largest, estimate, metadata.settings) if metadata else (),
        _ops([whole.functions[name] for name in whole.signatures]),
        expert_costs(whole),
        neural_engine.obstacles(bundle),
        _plan(bundle, chosen or usual) if has_plan else None,
        lint(whole, read_weights=True),
    )


def _ops(functions: list[Function]) -> dict[str, dict[str, Counter[str]]]:
    ops: dict[str, dict[str, Counter[str]]] = {}
    for function in functions:
        for op in function.body.walk():
            if not op.is_constexpr:
                ops.setdefault(_precision(op), {}).setdefault(function.name, Counter())[op.type] += 1
    return dict(sorted(ops.items(), key=lambda entry: -sum(kinds.total() for kinds in entry[1].values())))


def _precision(op: Op) -> str:
    return (op.outputs or op.uses())[0].type.dtype


def _plan(bundle: Bundle, compute_units: str) -> ComputePlan:
    """When Core ML refuses a package, the rest of the inspection is what may explain it."""
    try:
        return ComputePlan(compute_units, compute_plan.placements(bundle, compute_units))
    except ConversionError as error:
        return ComputePlan(compute_units, {}, error.cause)
