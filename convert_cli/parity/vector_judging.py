"""Runs a package that answers with vectors, holds its task's figures to their limits, and says what went wrong."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convert_cli import backends
from convert_cli.calls import Call, Run, Runtime
from convert_cli.errors import InputError
from convert_cli.measures import Measure
from convert_cli.package import filenames
from convert_cli.package.names import module_of
from convert_cli.package.saved import Saved
from convert_cli.parity import advice, diagnosis, limits
from convert_cli.parity.diagnosis import Diagnosis, LayerWatch
from convert_cli.parity.gate import History
from convert_cli.parity.record import MEASURED_SCHEMA, BadOp, Failure, MeasuredProbe, MeasuredVariant, Report
from convert_cli.parity.vector_reference import Cases, Results
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions
from convert_cli.tasks.tokenising import PackageUsage
from convert_cli.tasks.vector import Compared, VectorTask
from convert_cli.validation import flag
from convert_cli.version import __version__

_TIE_MARGINS = {"fp16": 2**-5, "fp32": 2**-13}
_ON_PADDING = (
    "Only padded texts fail. If fp32 fails too, the model's own code may let padding reach the text, as ConvBERT's "
    "does. Such a package is right only for a text that fills one of its lengths."
)
_ON_USAGE = (
    "The model's own files have changed since the conversion, or the metadata or manifest has. Convert it again."
)


@dataclass(frozen=True)
class _Comparison:
    measures: Sequence[Measure]
    # For each case, by the measure's name.
    figures: Sequence[dict[str, float]]
    failures: Sequence[Failure]


@torch.no_grad()
def check(
    task: VectorTask, bundle: Saved, results: Results, options: GateOptions, history: History, progress: Progress
) -> Report:
    metadata, given, settings = bundle.metadata, results.given, bundle.metadata.settings
    # The gate of a comparison is made for one variant, and checks them all.
    task = type(task)(settings)
    runtime = backends.of(settings).run(bundle, options)
    stage = f"Checking {settings.variant} on {'Core ML' if runtime.name == 'coreml' else 'the simulator'}"
    progress(stage)
    runs = [[Call(task.feed(case.encoded, case.length, given.usage.pad_id), [0])] for case in given.cases]
    layers = LayerWatch(metadata, given.probes)
    actual = torch.cat(list(runtime.output_rows(runs, layers.watchers(), lambda done: progress(stage, done, 1))))
    if actual.shape != (expected := results.original.vectors).shape:
        raise InputError(f"The package gives {actual.shape[-1]} values for a text, and the model {expected.shape[-1]}.")

    tie_margin = _TIE_MARGINS[settings.precision] if options.tie_margin is None else options.tie_margin
    compared = Compared(given.cases, expected.double(), actual.double(), given.usage, options.top_k, tie_margin)
    # The user's limits are those on a compressed package's loss, and otherwise those on rounding.
    chosen = [_as_given(measure, options) for measure in task.measures(settings.weights if results.quantised else None)]
    shown = rounding = _compare(task, compared, chosen, "from compression, " * bool(results.quantised))
    if results.quantised:
        same = dataclasses.replace(compared, expected=results.quantised.vectors.double())
        rounding = _compare(task, same, task.measures(None), "against PyTorch with the same compressed weights, ")

    cause, steps = Diagnosis(), list[str]()
    if failed := {failure.probe for failure in rounding.failures}:
        progress("Looking for the cause")
        errors = layers.errors(results.quantised or results.original)
        cause = _diagnose(runtime, runs, given, failed, actual, errors, limits.layer_noise(settings))
        is_full = {case.name: case.length == len(case.encoded.ids) for case in given.cases}
        if not cause.bad_op and not any(is_full[name] for name in failed):
            steps.append(_ON_PADDING)
        steps += advice.on_fault(cause, failed, settings, runtime.name, history)
    elif shown.failures:
        broken = (one for one in chosen if not all(one.allows(row[one.name]) for row in shown.figures))
        steps += _on_loss([flag(one.option) for one in broken if one.option])
    misuse = list(_usage_failures(bundle, given))
    failures = (*misuse, *(rounding.failures or shown.failures))

    failed, answers = {one.probe for one in failures}, (compared.expected, compared.actual)
    rows = zip(
        given.cases, *(task.answers(given.cases, side, given.usage) for side in answers), shown.figures, strict=True
    )
    variant = MeasuredVariant(
        name=settings.variant,
        verdict="fail" if failures else "pass",
        package=bundle.path.name,
        bytes=bundle.bytes,
        task=task.name,
        answer=task.answer,
        measures=tuple(chosen),
        tie_margin=tie_margin,
        figures={one.name: one.total([row[one.name] for row in shown.figures]) for one in chosen},
        first_diverging_layer=cause.layer,
        first_bad_op=cause.bad_op,
        probes=tuple(
            MeasuredProbe(
                case.name, "fail" if case.name in failed else "pass", str(case.text), len(case.encoded.ids), *row
            )
            for case, *row in rows
        ),
        layers=layers.results(results.original),
        failures=failures,
        advice=(*[_ON_USAGE] * bool(misuse), *steps),
        is_compressed=results.quantised is not None,
    )
    return Report(
        verdict=variant.verdict,
        runtime=runtime.name,
        compute_units=options.compute_units if runtime.name == "coreml" else None,
        model=metadata.model,
        revision=metadata.revision,
        saved_reference=results.is_saved,
        version=__version__,
        variants=(variant,),
        schema=MEASURED_SCHEMA,
    )


def _as_given(measure: Measure, options: GateOptions) -> Measure:
    limit = getattr(options, measure.option) if measure.option else None
    return measure if limit is None else dataclasses.replace(measure, limit=limit)


def _compare(task: VectorTask, compared: Compared, measures: Sequence[Measure], lead_in: str) -> _Comparison:
    """Each case must meet each limit by itself, so no text can hide another's fault."""
    values, failures = task.figures(compared), []
    figures = [{one.name: float(values[one.name][row]) for one in measures} for row in range(len(compared.cases))]
    for case, own, vector in zip(compared.cases, figures, compared.actual, strict=True):
        reasons = [one.breach(own[one.name]) for one in measures if not one.allows(own[one.name])]
        reasons = reasons if vector.isfinite().all() else ["the output holds NaN or infinity"]
        failures += [Failure(case.name, lead_in + reason) for reason in reasons]
    return _Comparison(measures, figures, failures)


def _usage_failures(bundle: Saved, given: Cases) -> Iterator[Failure]:
    """An app takes its labels and prompts from the package, so a wrong one is as bad as a wrong weight."""
    stored = {"package": bundle.metadata.usage}
    if filenames.is_split(bundle.path):
        stored["manifest"] = json.loads((bundle.path / filenames.SPLIT_MANIFEST).read_bytes()).get("usage")
    # A field that was added after the package was made has its default there.
    defaults = _as_json(PackageUsage((), -1))
    for place, usage in stored.items():
        usage = defaults | (usage if isinstance(usage, dict) else {})
        for name, value in _as_json(given.usage).items():
            if usage[name] != value:
                yield Failure("usage", f"the {place} has {name} {usage[name]!r}, and the model {value!r}")


def _as_json(usage: PackageUsage) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(usage)))


def _diagnose(
    runtime: Runtime, runs: Sequence[Run], given: Cases, failed: set[str], actual: Tensor, errors: Tensor, noise: float
) -> Diagnosis:
    suspects = [number for number, case in enumerate(given.cases) if case.name in failed]
    departures = diagnosis.departures(errors, given.probes, noise)
    layer = min((at for number in suspects if (at := departures[number]) is not None), default=None)
    # The case to run again op by op: one with a NaN if there is any, and a short one.
    suspect = min(suspects, key=lambda number: (bool(actual[number].isfinite().all()), given.cases[number].length))
    bad_op = None
    if found := runtime.first_non_finite([runs[suspect]]):
        bad_op = BadOp(found.op, found.output, module_of(found.output), "nan" if found.is_nan else "overflow")
    return Diagnosis(layer, bad_op, is_unplaced=len(errors) > 0 and layer is None and not bad_op)


def _on_loss(flags: Sequence[str]) -> Iterator[str]:
    yield from advice.on_loss(None, (), "fresh")
    if flags:
        yield f"If this loss is acceptable, loosen {' and '.join(f'`{one}`' for one in flags)}."
