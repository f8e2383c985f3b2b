"""The tables that the forms share, as visible text that each form escapes in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from convert_cli.parity.record import AnyVariant, MeasuredProbe, Position, ProbeResult, Report
from convert_cli.report import numbers, replies, views
from convert_cli.report.text import visible

# The memory bandwidth of each chip. docs/reports.md gives the sources.
_BYTES_PER_SECOND = {"A17 Pro": 51.2e9, "M4": 120e9, "M4 Pro": 273e9}
_ON_SPEED = (
    " Under each chip is the bound that its memory bandwidth puts on tokens per second. "
    "It is not a measurement, and real speeds are lower."
)

AnyProbe = ProbeResult | MeasuredProbe


@dataclass(frozen=True)
class Column:
    heading: str
    # Names, tokens and text come from outside. Numbers and verdicts are ours.
    kind: Literal["name", "token", "text", "number", "verdict"]
    cells: Sequence[str]


def variants(report: Report) -> list[Column]:
    rows = report.variants
    return [
        Column("variant", "name", [visible(row.name) for row in rows]),
        Column("size", "number", [numbers.size(row.bytes) for row in rows]),
        *_figures([views.of(row).totals() for row in rows]),
        Column("verdict", "verdict", [row.verdict for row in rows]),
    ]


def matching_replies(report: Report) -> list[Column]:
    """One column, or none if there were no replies."""
    cells = [replies.matching(variant) for variant in report.variants]
    return [Column("same replies", "number", cells)] if any(variant.replies for variant in report.variants) else []


def shipping(report: Report) -> list[Column]:
    """What each variant of a comparison would be like in an app. There are no columns for any other report."""
    costs = [variant.device for variant in report.variants if variant.device]
    if len(costs) < len(report.variants):
        return []
    columns = [
        Column("variant", "name", [visible(variant.name) for variant in report.variants]),
        *matching_replies(report),
        Column("memory", "number", [numbers.size(cost.memory) for cost in costs]),
    ]
    if views.of(report.variants[0]).has_tokens:
        columns.append(Column("read/token", "number", [numbers.size(cost.read_per_token) for cost in costs]))
        for chip, speed in _BYTES_PER_SECOND.items():
            bounds = (numbers.magnitude(speed / max(1, cost.read_per_token)) for cost in costs)
            columns.append(Column(chip, "number", [f"\N{LESS-THAN OR EQUAL TO}{bound}/s" for bound in bounds]))
    return columns


def on_shipping(report: Report) -> str:
    return "Memory is an estimate." + _ON_SPEED * views.of(report.variants[0]).has_tokens


def probes(variant: AnyVariant, rows: Sequence[AnyProbe]) -> list[Column]:
    """`rows` are some of the variant's probes."""
    view = views.of(variant)
    answers = [view.answers(row) for row in rows]
    return [
        Column("probe", "name", [visible(row.name) for row in rows]),
        Column(view.answer_heading, "token", [expected for expected, _ in answers]),
        Column("package", "token", [actual for _, actual in answers]),
        *_figures([view.figures(row) for row in rows]),
        Column("verdict", "verdict", [row.verdict for row in rows]),
    ]


def layers(variant: AnyVariant) -> list[Column]:
    rows = variant.layers
    return [
        Column("layer", "name", [visible(row.module) for row in rows]),
        Column("relative error", "number", [numbers.magnitude(row.error) for row in rows]),
        Column("PyTorch's peak", "number", [numbers.magnitude(row.reference_peak) for row in rows]),
        Column("package's peak", "number", [numbers.magnitude(row.package_peak) for row in rows]),
    ]


def flips(probe: ProbeResult) -> list[Position]:
    """The positions at which the two sides' argmax differs."""
    return [position for position in probe.positions if position.expected_id != position.actual_id]


def worst_probes(variant: AnyVariant, count: int) -> list[AnyProbe]:
    """The failing probes, then those of the largest error, in the order in which they ran."""
    every: Sequence[AnyProbe] = variant.probes
    error = views.of(variant).error
    ranked = sorted(
        range(len(every)), key=lambda at: (every[at].verdict == "pass", -numbers.severity(error(every[at])))
    )
    return [every[at] for at in sorted(ranked[:count])]


def other_probes(variant: AnyVariant, shown: Sequence[AnyProbe]) -> str:
    """A sentence that counts the probes left out, or nothing."""
    hidden = len(variant.probes) - len(shown)
    if not hidden:
        return ""
    failed = sum(probe.verdict == "fail" for probe in variant.probes) - sum(probe.verdict == "fail" for probe in shown)
    return f"{numbers.counted(hidden, 'more probe')} not shown: {hidden - failed:,} passed, {failed:,} failed."


def _figures(rows: Sequence[dict[str, str]]) -> list[Column]:
    """A row that lacks a heading, as with another --top-k, has an empty cell there."""
    headings = dict.fromkeys(heading for row in rows for heading in row)
    return [Column(heading, "number", [row.get(heading, "") for row in rows]) for heading in headings]
