"""Runs a package on the probes, and judges it against the reference."""

import itertools
from collections.abc import Iterator

import torch

from convert_cli import __version__
from convert_cli.errors import InputError
from convert_cli.package.metadata import Metadata
from convert_cli.package.reader import Package
from convert_cli.parity import diagnosis
from convert_cli.parity import limits as defaults
from convert_cli.parity.metrics import Metrics, measure
from convert_cli.parity.probes import Probe
from convert_cli.parity.record import Failure, Limits, Position, ProbeResult, Report, Variant
from convert_cli.parity.reference import Reference
from convert_cli.progress import Progress
from convert_cli.runtime.interface import Runtime
from convert_cli.runtime.selection import open_runtime
from convert_cli.settings import GateOptions

# The logits of this many positions and tokens are compared at once.
_MEASURED_ELEMENTS = 1 << 20


def check(package: Package, reference: Reference, options: GateOptions, progress: Progress) -> Report:
    metadata, runtime = Metadata.of(package), open_runtime(package, options.runtime, options.compute_units)
    variant = _judge(package, metadata, runtime, reference, options, progress)
    return Report(
        verdict=variant.verdict,
        runtime=runtime.name,
        compute_units=options.compute_units if runtime.name == "coreml" else None,
        model=metadata.model,
        revision=metadata.revision,
        saved_reference=reference.is_saved,
        version=__version__,
        variants=(variant,),
    )


@torch.no_grad()
def _judge(
    package: Package,
    metadata: Metadata,
    runtime: Runtime,
    reference: Reference,
    options: GateOptions,
    progress: Progress,
) -> Variant:
    probes = reference.probes
    limits = defaults.for_package(metadata.settings, options)
    stage = f"Checking {metadata.settings.variant} on {'Core ML' if runtime.name == 'coreml' else 'the simulator'}"
    progress(stage)
    runs = [probe.calls() for probe in probes]
    watch = diagnosis.LayerWatch(metadata, reference, runs)
    pieces = runtime.logits(runs, watch.watchers(), lambda done: progress(stage, done, 1))
    metrics = _measure(pieces, reference, options.top_k, limits.tie_margin)

    ends = list(itertools.accumulate(len(probe.positions) for probe in probes))
    spans = [slice(end - len(probe.positions), end) for probe, end in zip(probes, ends, strict=True)]
    broken = [
        list(_failures(probe, metrics[span], limits, reference)) for probe, span in zip(probes, spans, strict=True)
    ]
    results = tuple(
        _probe_result(probe, metrics[span], bool(failures), reference)
        for probe, span, failures in zip(probes, spans, broken, strict=True)
    )
    failed = [number for number, failures in enumerate(broken) if failures]
    layers, layer, bad_op = watch.results(), None, None
    if failed:
        progress("Looking for the cause")
        errors = watch.errors()
        errors = torch.cat([errors[:, spans[number]] for number in failed], dim=1)
        layer = diagnosis.first_diverging_layer(errors, defaults.layer_noise(metadata.settings))
        suspect = min(failed, key=lambda n: (bool(metrics[spans[n]].is_finite.all()), len(probes[n].ids)))
        bad_op = diagnosis.first_bad_op(runtime, runs[suspect])
    return Variant(
        name=metadata.settings.variant,
        verdict="fail" if failed else "pass",
        package=package.path.name,
        bytes=package.bytes,
        positions=ends[-1],
        last_argmax_match=all(bool(_agrees(metrics)[end - 1]) for end in ends),
        top_k=options.top_k,
        perplexity_change=float((metrics.extra_loss.sum() / max(1, ends[-1] - len(probes))).expm1()),
        first_diverging_layer=layer,
        first_bad_op=bad_op,
        limits=limits,
        probes=results,
        layers=layers,
        failures=tuple(itertools.chain(*broken)),
        advice=diagnosis.advice(metadata, runtime.name, bad_op, layer, len(layers)) if failed else (),
        **_summary(metrics),
    )


def _measure(pieces: Iterator[torch.Tensor], reference: Reference, top_k: int, tie_margin: float) -> Metrics:
    next_ids = torch.tensor([token for probe in reference.probes for token in probe.next_ids()])
    parts, start = [], 0
    for actual in pieces:
        if actual.shape[-1] != reference.vocabulary:
            raise InputError(f"The package has {actual.shape[-1]} logits, and the model {reference.vocabulary}.")
        expected, following = reference.expected(start, start + len(actual)), next_ids[start : start + len(actual)]
        step = max(1, _MEASURED_ELEMENTS // reference.vocabulary)
        for rows in (slice(first, first + step) for first in range(0, len(actual), step)):
            parts.append(measure(expected[rows], actual[rows], following[rows], top_k, tie_margin))
        start += len(actual)
    assert start == len(next_ids), "the runtime returned too few positions"
    return Metrics.join(parts)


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


def _failures(probe: Probe, metrics: Metrics, limits: Limits, reference: Reference) -> Iterator[Failure]:
    """Each test is written so that a NaN fails it."""

    def at(row: torch.Tensor, reason: str) -> Failure:
        index = probe.positions[int(row)]
        return Failure(probe.name, reason, index, reference.decode(probe.ids[index]))

    if not metrics.is_finite.all():
        yield at(metrics.is_finite.int().argmin(), "the logits hold NaN or infinity")
        return
    mean_kl, most_kl = float(metrics.kl.double().mean()), limits.max_kl * defaults.POSITION_KL_FACTOR
    if not mean_kl <= limits.max_kl:
        yield at(metrics.kl.argmax(), f"mean KL {mean_kl:.3g} is over the limit of {limits.max_kl:g}")
    elif not metrics.kl.max() <= most_kl:
        yield at(metrics.kl.argmax(), f"KL {metrics.kl.max():.3g} at one position is over the limit of {most_kl:g}")
    if not (share := float(metrics.argmax_holds.double().mean())) >= limits.min_argmax_agreement:
        reason = f"argmax agreement {share:.1%}, ties excused, is under the limit of {limits.min_argmax_agreement:.1%}"
        yield at(metrics.argmax_holds.int().argmin(), reason)
    if not (share := float(metrics.top_k_holds.double().mean())) >= limits.min_top_k_overlap:
        reason = f"top-k overlap {share:.1%}, ties excused, is under the limit of {limits.min_top_k_overlap:.1%}"
        yield at(metrics.top_k_holds.argmin(), reason)
    if limits.max_abs_diff is not None and not metrics.abs_diff.max() <= limits.max_abs_diff:
        reason = f"max abs diff {metrics.abs_diff.max():.3g} is over the limit of {limits.max_abs_diff:g}"
        yield at(metrics.abs_diff.argmax(), reason)
