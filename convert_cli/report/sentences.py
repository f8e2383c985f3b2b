"""The sentences that the forms share. They keep our words apart from the names and tokens that they quote."""

from collections.abc import Sequence
from itertools import chain, groupby, islice, zip_longest
from operator import attrgetter

from convert_cli.parity.record import AnyVariant, Failure, Report
from convert_cli.report import numbers, views
from convert_cli.report.text import quoted, visible


class Name(str):
    """A part of a sentence that came from outside, which a form sets as code."""


# Visible text throughout.
Sentence = Sequence[str]


def framework(report: Report) -> str:
    return "Core AI" if report.runtime.startswith("coreai") else "Core ML"


def runtime(report: Report) -> str:
    if report.runtime == "simulator":
        return "simulator (a model of Core ML, not Core ML itself)"
    if report.runtime == "coreai":
        return "Core AI (Apple's runtime, on the saved file as it is)"
    if report.runtime == "coreai-widened":
        return "Core AI (Apple's runtime, on the saved program in stages, with its sums widened to fp32)"
    name = "Core ML" if report.runtime == "coreml" else report.runtime
    return visible(f"{name} ({report.compute_units})" if report.compute_units else name)


def notes(report: Report) -> list[str]:
    saved = "The reference's results came from a saved file"
    saved += ", so KL is a lower bound." if views.of(report.variants[0]).has_tokens else "."
    return [saved] * report.saved_reference + [*map(visible, report.notes)]


def coverage(variant: AnyVariant) -> str:
    return views.of(variant).coverage()


def limits(variant: AnyVariant) -> str:
    return ", ".join(views.of(variant).limits())


def limits_of(variant: AnyVariant) -> str:
    return f"Limits for {views.of(variant).scope()}: {limits(variant)}"


def choice(report: Report) -> Sentence:
    """How a comparison ends. It is empty for any other report."""
    if not any(variant.device for variant in report.variants):
        return ()
    best = next((variant for variant in report.variants if variant.name == report.smallest_passing), None)
    if best is None:
        return ("No variant meets the limits.",)
    return "The smallest variant that meets the limits is ", Name(visible(best.name)), f" ({numbers.size(best.bytes)})."


def failure(broken: Failure) -> Sentence:
    if not broken.token:
        return Name(visible(broken.probe)), f": {visible(broken.reason).rstrip('.')}."
    return (
        Name(visible(broken.probe)),
        f": {visible(broken.reason).rstrip('.')}. Worst at position {broken.index}, token ",
        Name(quoted(broken.token)),
        ".",
    )


def failures(variant: AnyVariant, count: int) -> list[Sentence]:
    """Some failures, each probe's first before any probe's second, and how many more there are."""
    by_probe = (list(group) for _, group in groupby(variant.failures, attrgetter("probe")))
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_probe)))
    lines = [failure(broken) for broken in islice(in_turn, count)]
    if len(variant.failures) > count:
        lines.append((f"{numbers.counted(len(variant.failures) - count, 'more failure')} not shown.",))
    return lines


def causes(variant: AnyVariant) -> list[Sentence]:
    """Where in the package the error starts."""
    lines: list[Sentence] = []
    if (number := variant.first_diverging_layer) is not None:
        line = [f"First layer that departs from PyTorch: {number}"]
        if number < len(variant.layers):
            layer = variant.layers[number]
            line += [", ", Name(visible(layer.module)), f", relative error {numbers.magnitude(layer.error)}"]
        lines.append([*line, "."])
    if op := variant.first_bad_op:
        line = [f"First op that {'overflowed' if op.kind == 'overflow' else 'made a NaN'}: ", Name(visible(op.op))]
        line += [" (output ", Name(visible(op.output)), ")"]
        if op.module:
            line += [" in ", Name(visible(op.module))]
        lines.append([*line, "."])
    return lines
