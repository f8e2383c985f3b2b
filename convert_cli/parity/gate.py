"""Runs a package on the probes, and judges it against the reference."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from convert_cli.errors import InputError
from convert_cli.package.bundle import Bundle
from convert_cli.parity import conditioning, diagnosis, routing, rules
from convert_cli.parity import limits as defaults
from convert_cli.parity.metrics import Metrics, measure
from convert_cli.parity.probes import Probe
from convert_cli.parity.record import Failure, Limits, Position, ProbeResult, Report, Variant
from convert_cli.parity.reference import Reference
from convert_cli.progress import Progress
from convert_cli.runtime.driver import open_bundle
from convert_cli.runtime.interface import Runtime
from convert_cli.settings import GateOptions
from convert_cli.version import __version__

# The logits of this many positions and tokens are compared at once.
_MEASURED_ELEMENTS = 1 << 20

# From the KL that was measured and its limit, the bits per weight that would meet it.
BudgetFor = Callable[[float, float], float | None]


def check(
    bundle: Bundle, reference: Reference, options: GateOptions, progress: Progress, budget_for: BudgetFor | None = None
) -> Report:
    runtime = open_bundle(bundle, options)
    variant = _judge(bundle, runtime, reference, options, progress, budget_for)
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


@torch.no_grad()
def _judge(
    bundle: Bundle,
    runtime: Runtime,
    reference: Reference,
    options: GateOptions,
    progress: Progress,
    budget_for: BudgetFor | None,
) -> Variant:
    """Each probe is held to the limits of rounding. A compressed package meets those against its twin, and its loss
    over all probes is held to the limits of its format."""
    metadata, probes, settings = bundle.metadata, reference.probes, bundle.metadata.settings
    exact = reference.twin or reference
    limits = defaults.chosen(settings, options, is_compressed=reference.twin is not None)
    rounding = defaults.of_rounding(settings) if reference.twin else limits

    stage = f"Checking {settings.variant} on {'Core ML' if runtime.name == 'coreml' else 'the simulator'}"
    progress(stage)
    runs = [probe.calls(settings) for probe in probes]
    watch = diagnosis.LayerWatch(metadata, probes)
    routers = routing.RouterWatch(bundle.whole, probes, runs)
    pieces = runtime.logits(runs, watch.watchers() | routers.watchers(), lambda done: progress(stage, done, 1))
    # The watchers have all been called by the first piece.
    pieces = itertools.chain([next(pieces)], pieces)
    # A router's margin is a fraction of its largest score, which is several times its scores' spread.
    exact = routers.followed(exact, rounding.tie_margin / 8)
    reference = reference if reference.twin else exact
    measured = _measure(pieces, [reference, exact] if reference.twin else [reference], options.top_k, limits)
    metrics, faults = measured[0], measured[-1]

    places = [(probe, index) for probe in probes for index in probe.positions]
    ends = list(itertools.accumulate(len(probe.positions) for probe in probes))
    spans = [slice(end - len(probe.positions), end) for probe, end in zip(probes, ends, strict=True)]

    def failure(row: torch.Tensor, reason: str) -> Failure:
        probe, index = places[int(row)]
        return Failure(probe.name, reason, index, reference.decode(probe.ids[index]))

    against = "against PyTorch with the same compressed weights, " if reference.twin else ""
    layer_errors, noise, broken = watch.errors(exact), defaults.layer_noise(settings), []
    held_to = [rounding] * len(spans)
    if (most := rounding.max_abs_diff) and options.max_abs_diff is None and most < faults.abs_diff.max() < 100 * most:
        # The default limit gives way on a probe where rounding alone moves the reference by nearly as much.
        own = conditioning.own_error(exact)
        held_to = [dataclasses.replace(rounding, max_abs_diff=max(most, 2 * float(own[span].max()))) for span in spans]
    for span, allowed, departure in zip(spans, held_to, diagnosis.departures(layer_errors, spans, noise), strict=True):
        breaches = rules.breaches(faults[span], allowed, departure=departure)
        broken.append([failure(span.start + row, against + reason) for row, reason in breaches])
    failures, failed = list(itertools.chain(*broken)), [number for number, found in enumerate(broken) if found]
    layer, bad_op, advice = None, None, []
    if failed:
        progress("Looking for the cause")
        errors = torch.cat([layer_errors[:, spans[number]] for number in failed], dim=1)
        layer = diagnosis.first_diverging_layer(errors, noise)
        suspect = min(failed, key=lambda n: (bool(metrics[spans[n]].is_finite.all()), len(probes[n].ids)))
        bad_op = diagnosis.first_bad_op(runtime, runs[suspect])
        advice = diagnosis.advice(settings, runtime.name, bad_op, is_unplaced=len(errors) > 0 and layer is None)
        advice = [*routers.advice(exact), *advice]
    elif reference.twin:
        for row, reason in rules.breaches(metrics, limits, each_position=False):
            failures.append(failure(row, f"from compression, over all probes, {reason}"))
        if failures:
            advice = diagnosis.advice_on_loss(budget_for and budget_for(_summary(metrics)["mean_kl"], limits.max_kl))

    results = zip(probes, spans, broken, strict=True)
    return Variant(
        name=settings.variant,
        verdict="fail" if failures else "pass",
        package=bundle.path.name,
        bytes=bundle.bytes,
        positions=ends[-1],
        last_argmax_match=all(bool(_agrees(metrics)[end - 1]) for end in ends),
        top_k=options.top_k,
        perplexity_change=float(metrics.extra_loss.nanmean().expm1()) if metrics.is_finite.all() else math.nan,
        first_diverging_layer=layer,
        first_bad_op=bad_op,
        limits=limits,
        probes=tuple(_probe_result(probe, metrics[span], bool(found), reference) for probe, span, found in results),
        layers=watch.results(reference),
        failures=tuple(failures),
        advice=tuple(advice),
        **_summary(metrics),
    )


def _measure(
    pieces: Iterator[torch.Tensor], references: Sequence[Reference], top_k: int, limits: Limits
) -> list[Metrics]:
    vocabulary = references[0].vocabulary
    next_ids = torch.tensor([token for probe in references[0].probes for token in probe.next_ids()])
    step, start = max(1, _MEASURED_ELEMENTS // vocabulary), 0
    parts: list[list[Metrics]] = [[] for _ in references]
    for actual in pieces:
        if actual.shape[-1] != vocabulary:
            raise InputError(f"The package has {actual.shape[-1]} logits, and the model {vocabulary}.")
        following = next_ids[start : start + len(actual)]
        for reference, measured in zip(references, parts, strict=True):
            expected = reference.expected(start, start + len(actual))
            for rows in (slice(first, first + step) for first in range(0, len(actual), step)):
                measured.append(measure(expected[rows], actual[rows], following[rows], top_k, limits))
        start += len(actual)
    assert start == len(next_ids), "the runtime returned too few positions"
    return list(map(Metrics.join, parts))


def _agrees(metrics: Metrics) -> torch.Tensor:
    return (metrics.expected_id == metrics.actual_id) & metrics.is_finite


def _summary(metrics: Metrics) -> dict[str, float]:
    return {
        "argmax_agreement": float(_agrees(metrics).double().mean()),
        "top_k_overlap": float(metrics.top_k_overlap.double().mean()),
        "max_abs_diff": float(metrics.abs_diff.max()),
        "mean_kl": float(metrics.kl.double().mean()),
    }


def _probe_result(probe: Probe, metrics: Metrics, failed: bool, reference: Reference) -> ProbeResult:
    decode = reference.decode
    columns = (metrics.expected_id, metrics.actual_id, metrics.argmax_holds, metrics.kl)
    positions = tuple(
        Position(at, decode(probe.ids[at]), want, decode(want), got, decode(got), holds and want != got, kl)
        for at, want, got, holds, kl in zip(probe.positions, *(column.tolist() for column in columns), strict=True)
    )
    return ProbeResult(probe.name, "fail" if failed else "pass", positions=positions, **_summary(metrics))
