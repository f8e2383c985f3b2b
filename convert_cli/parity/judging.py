"""Judges a language model: observes its package on the probes, compares it with the reference, and diagnoses."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from convert_cli import backends
from convert_cli.calls import Runtime
from convert_cli.package.saved import Saved
from convert_cli.parity import advice, comparison, diagnosis, foreign, replies, results
from convert_cli.parity import limits as defaults
from convert_cli.parity.diagnosis import Diagnosis
from convert_cli.parity.foreign_runtime import ForeignRuntime
from convert_cli.parity.gate import BudgetFor, History
from convert_cli.parity.observation import Against, Observation, observe
from convert_cli.parity.record import Failure, Limits, Report, Variant
from convert_cli.parity.reference import Reference
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions, Settings
from convert_cli.version import __version__

_RUNTIMES = {"coreml": "Core ML", "simulator": "the simulator"}


@dataclass(frozen=True)
class _Findings:
    on_prompts: Sequence[Failure] = ()
    on_replies: Sequence[Failure] = ()
    cause: Diagnosis = dataclasses.field(default_factory=Diagnosis)
    advice: Sequence[str] = ()

    @property
    def failures(self) -> tuple[Failure, ...]:
        return *self.on_prompts, *self.on_replies


@torch.no_grad()
def check(
    bundle: Saved,
    reference: Reference,
    options: GateOptions,
    progress: Progress,
    budget_for: BudgetFor | None = None,
    history: History = "stored",
) -> Report:
    settings = bundle.metadata.settings
    is_compressed = reference.quantised is not None or (history == "foreign" and settings.weights is not None)
    # The user's limits are those on a compressed package's loss, and otherwise those on rounding.
    limits = defaults.chosen(bundle.metadata, options, is_compressed)
    runtime = backends.of(settings).run(bundle, options)
    if isinstance(bundle, foreign.ForeignBundle):
        runtime, limits = ForeignRuntime(runtime, bundle.interface), bundle.interface.applicable(limits)
    stage = f"Checking {settings.variant} on {_RUNTIMES.get(runtime.name, 'Core AI')}"
    progress(stage)
    seen = observe(bundle, runtime, reference, options.top_k, limits.tie_margin, lambda done: progress(stage, done, 1))

    found = _Findings()
    # Only a package of ours says which of its weights stand for which of the model's.
    if reference.quantised or not is_compressed:
        rounding = defaults.of_rounding(settings) if is_compressed else limits
        found = _faults(seen, runtime, settings, rounding, options.max_abs_diff is None, history, progress)
    if is_compressed and not found.failures:
        found = _losses(seen.original, limits, budget_for, history)

    variant = Variant(
        name=settings.variant,
        verdict="fail" if found.failures else "pass",
        package=bundle.path.name,
        bytes=bundle.bytes,
        top_k=options.top_k,
        first_diverging_layer=found.cause.layer,
        first_bad_op=found.cause.bad_op,
        limits=limits,
        probes=tuple(results.of_probes(seen.original, _names(found.failures))),
        layers=seen.layers.results(seen.original.reference),
        failures=found.failures,
        advice=tuple(found.advice),
        replies=replies.collect(seen.original, _names(found.on_replies), bundle, runtime, progress),
        is_compressed=is_compressed,
        **results.totals(seen.original),
    )
    return Report(
        verdict=variant.verdict,
        runtime=runtime.name,
        compute_units=options.compute_units if runtime.name == "coreml" else None,
        model=bundle.metadata.model,
        revision=bundle.metadata.revision,
        saved_reference=reference.is_saved,
        version=__version__,
        variants=(variant,),
    )


def _faults(
    seen: Observation,
    runtime: Runtime,
    settings: Settings,
    limits: Limits,
    allows_own_error: bool,
    history: History,
    progress: Progress,
) -> _Findings:
    """What rounding does not explain, against the model with the package's own weights."""
    against, noise = seen.same_weights, defaults.layer_noise(settings)
    probes, layer_errors = against.reference.probes, seen.layers.errors(against.reference)
    lead_in = "against PyTorch with the same compressed weights, " * (against is not seen.original)
    departures = diagnosis.departures(layer_errors, probes, noise)
    found = _Findings(
        comparison.compare(against, comparison.on_rounding(against, limits, departures, allows_own_error), lead_in),
        comparison.compare(against, comparison.on_replies(probes, limits), lead_in),
    )
    if not (failed := _names(found.failures)):
        return found
    progress("Looking for the cause")
    cause = diagnosis.diagnose(runtime, seen.runs, probes, failed, against.metrics, layer_errors, noise)
    steps = *seen.routers.advice(against.reference), *advice.on_fault(cause, failed, settings, runtime.name, history)
    return dataclasses.replace(found, cause=cause, advice=steps)


def _losses(against: Against, limits: Limits, budget_for: BudgetFor | None, history: History) -> _Findings:
    """What compression costs, against the original model."""
    probes, lead_in = against.reference.probes, "from compression, " * (history != "foreign")
    requirements = list(comparison.on_loss(probes, limits))
    found = _Findings(
        comparison.compare(against, requirements, lead_in),
        comparison.compare(against, comparison.on_replies(probes, limits), lead_in),
    )
    if not found.failures:
        return found
    worst = max(float(against.metrics[one.rows].kl.mean()) for one in requirements)
    # A budget that meets the limit on KL says nothing about replies.
    budget = budget_for(worst, limits.max_kl) if budget_for and worst > limits.max_kl and not found.on_replies else None
    flags = ["--max-kl"] * (worst > limits.max_kl) + ["--max-reply-gap"] * bool(found.on_replies)
    return dataclasses.replace(found, advice=list(advice.on_loss(budget, flags, history)))


def _names(failures: Sequence[Failure]) -> set[str]:
    return {failure.probe for failure in failures}
