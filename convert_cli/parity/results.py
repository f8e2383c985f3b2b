"""Turns the metrics of each position into the figures that a report holds."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from convert_cli.parity.metrics import Metrics
from convert_cli.parity.observation import Against
from convert_cli.parity.record import Position, ProbeResult
from convert_cli.tasks.probes import prompt_rows


def totals(against: Against) -> dict[str, Any]:
    """A variant's figures over all of its probes."""
    spans = prompt_rows(against.reference.probes)
    metrics = against.metrics[[row for rows in spans for row in rows]]
    return _summary(metrics) | {
        "positions": len(metrics.kl),
        "last_argmax_match": bool(_agrees(against.metrics[[rows[-1] for rows in spans]]).all()),
        "perplexity_change": float(metrics.extra_loss.nanmean().expm1()) if metrics.is_finite.all() else math.nan,
    }


def of_probes(against: Against, failed: Collection[str]) -> Iterator[ProbeResult]:
    probes, decode = against.reference.probes, against.reference.decode
    for probe, rows in zip(probes, prompt_rows(probes), strict=True):
        metrics = against.metrics[rows]
        columns = [one.tolist() for one in (metrics.expected_id, metrics.actual_id, metrics.argmax_holds, metrics.kl)]
        positions = tuple(
            Position(
                probe.place(at), decode(probe.ids[at]), want, decode(want), got, decode(got), holds and want != got, kl
            )
            for at, want, got, holds, kl in zip(probe.prompt_positions, *columns, strict=True)
        )
        yield ProbeResult(
            probe.name, "fail" if probe.name in failed else "pass", positions=positions, **_summary(metrics)
        )


def _agrees(metrics: Metrics) -> torch.Tensor:
    return (metrics.expected_id == metrics.actual_id) & metrics.is_finite


def _summary(metrics: Metrics) -> dict[str, Any]:
    return {
        "argmax_agreement": float(_agrees(metrics).double().mean()),
        "top_k_overlap": float(metrics.top_k_overlap.double().mean()),
        "max_abs_diff": float(metrics.abs_diff.max()),
        "mean_kl": float(metrics.kl.double().mean()),
    }
