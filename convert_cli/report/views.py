"""What the forms of report show of each kind of variant: next-token predictions, or a task's named figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from convert_cli.measures import Measure
from convert_cli.parity.record import MeasuredProbe, MeasuredVariant, ProbeResult, Variant
from convert_cli.report import numbers
from convert_cli.report.text import clipped, quoted, visible

_LONGEST_ANSWER = 60


@dataclass(frozen=True)
class OfTokens:
    variant: Variant

    has_tokens = True
    answer_heading = "last argmax: PyTorch"
    error_name, error_caption = "KL", "Mean KL for each package."

    def figures(self, row: Variant | ProbeResult) -> dict[str, str]:
        """By heading, for the variant or for one of its probes."""
        return {
            "argmax": numbers.share(row.argmax_agreement),
            f"top-{self.variant.top_k}": numbers.overlap(row.top_k_overlap, self.variant.top_k),
            "max abs diff": numbers.magnitude(row.max_abs_diff),
            "mean KL": numbers.magnitude(row.mean_kl),
        }

    def totals(self) -> dict[str, str]:
        return self.figures(self.variant) | {"perplexity": numbers.change(self.variant.perplexity_change)}

    def answers(self, probe: ProbeResult) -> tuple[str, str]:
        end = probe.positions[-1]
        return f"{end.expected_id} {quoted(end.expected)}", f"{end.actual_id} {quoted(end.actual)}"

    def error(self, row: Variant | ProbeResult) -> float:
        """The one figure that ranks probes and is plotted against size."""
        return row.mean_kl

    def error_limit(self) -> float | None:
        return self.variant.limits.max_kl

    def coverage(self) -> str:
        probes = self.variant.probes
        ties = sum(position.excused for probe in probes for position in probe.positions)
        sentence = f"{numbers.counted(self.variant.positions, 'position')} in {numbers.counted(len(probes), 'probe')}"
        return f"{sentence}, {numbers.counted(ties, 'argmax flip')} within a tie" if ties else sentence

    def scope(self) -> str:
        is_joint = self.variant.is_compressed
        return "the built-in probes together, and each of your prompts" if is_joint else "each probe"

    def limits(self) -> Iterator[str]:
        limit = self.variant.limits
        yield f"mean KL at most {limit.max_kl:g}"
        if limit.max_abs_diff is not None:
            yield f"max abs diff at most {limit.max_abs_diff:g}"
        if limit.min_top_k_overlap:
            yield f"top-{self.variant.top_k} overlap at least {limit.min_top_k_overlap * 100:g}%"
        if limit.min_argmax_agreement:
            yield f"argmax agreement at least {limit.min_argmax_agreement * 100:g}%"
        if limit.max_drift is not None:
            yield f"drift at most {limit.max_drift:.2g}"
        yield f"ties excused (margin {limit.tie_margin:.2g})"
        if limit.max_reply_gap is not None:
            yield f"a gap of at most {limit.max_reply_gap * 100:g}% in replies to your prompts"


@dataclass(frozen=True)
class OfFigures:
    variant: MeasuredVariant

    has_tokens = False

    @property
    def answer_heading(self) -> str:
        return f"{visible(self.variant.answer)}: PyTorch"

    @property
    def error_name(self) -> str:
        first = self.variant.measures[0]
        return visible(first.heading if first.kind == "error" else f"1 - {first.heading}")

    @property
    def error_caption(self) -> str:
        return f"Each package's {self.error_name}."

    def figures(self, row: MeasuredVariant | MeasuredProbe) -> dict[str, str]:
        return {visible(one.heading): numbers.measured(one, row.figures[one.name]) for one in self.variant.measures}

    def totals(self) -> dict[str, str]:
        return self.figures(self.variant)

    def answers(self, probe: MeasuredProbe) -> tuple[str, str]:
        return visible(clipped(probe.expected, _LONGEST_ANSWER)), visible(clipped(probe.actual, _LONGEST_ANSWER))

    def error(self, row: MeasuredVariant | MeasuredProbe) -> float:
        first = self.variant.measures[0]
        return first.error(row.figures[first.name])

    def error_limit(self) -> float | None:
        first = self.variant.measures[0]
        return None if first.limit is None else first.error(first.limit)

    def coverage(self) -> str:
        probes = self.variant.probes
        return (
            f"{numbers.counted(sum(one.tokens for one in probes), 'token')} in {numbers.counted(len(probes), 'probe')}"
        )

    def scope(self) -> str:
        return "each probe"

    def limits(self) -> Iterator[str]:
        yield from (_limit(one) for one in self.variant.measures if one.limit is not None)
        yield f"ties excused (margin {self.variant.tie_margin:.2g})"


def _limit(measure: Measure) -> str:
    assert measure.limit is not None
    amount = f"{measure.limit * 100:g}%" if measure.kind == "share" else f"{measure.limit:.9g}"
    return f"{visible(measure.heading)} at {'most' if measure.kind == 'error' else 'least'} {amount}"


def of(variant: Variant | MeasuredVariant) -> Any:
    return OfTokens(variant) if isinstance(variant, Variant) else OfFigures(variant)
