"""The report as GitHub's Markdown, small enough for a pull request comment.

Text from outside goes in code spans. A backslash would not do: GitHub finds mentions, issue numbers, emoji and
mathematics after it has removed the escapes.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from convert_cli.parity.record import AnyVariant, Report
from convert_cli.report import replies, sentences, tables
from convert_cli.report.sentences import Name, Sentence
from convert_cli.report.text import clipped, visible

# A comment holds 65,536 characters. The rest is room for whatever the caller puts around the report.
MAX_BYTES = 60_000

_PROBES = 20
_FAILURES = 10
_REPLIES = 10
_LONGEST_NAME = 120
_LONGEST_SENTENCE = 600
_CUT = "Parts were left out to fit a comment. The HTML and JSON reports hold everything."
_VERDICTS = {"pass": "pass", "fail": "**fail**"}

_SPAN_OR_WORD = re.compile(r"`([^`]+)`(?=[,.;:]?(?: |$))[,.;:]?|[^ ]+")
_PLAIN_WORD = re.compile(r"(?!\W*(?:www\.|gh-))[(\"]?(?:[+-]?[a-z0-9]+(?:[-+.,'/][a-z0-9]+)*)?[%)\",.;:]*", re.I)


def render(report: Report) -> str:
    kept: list[str] = []
    room = MAX_BYTES - len(_CUT) - 1
    cut = False
    for block in _blocks(report):
        needed = len(block.encode()) + 2
        if needed <= room:
            kept.append(block)
            room -= needed
        else:
            cut = True
    return "\n\n".join([*kept, _CUT] if cut else kept) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    """Blocks that each stand alone, the most needed first."""
    yield f"### {sentences.framework(report)} parity: {report.verdict.upper()}"
    revision = f" at {_code(visible(report.revision))}" if report.revision else ""
    yield (
        f"{_code(visible(report.model))}{revision} against PyTorch in fp32. "
        f"Runtime: {_prose(sentences.runtime(report))}."
    )
    yield table(tables.variants(report))
    if shipping := tables.shipping(report):
        yield from (table(shipping), tables.on_shipping(report), sentence(sentences.choice(report)))
    yield from (_diagnosis(variant) for variant in report.variants if variant.verdict == "fail")
    yield from (sentence([note]) for note in sentences.notes(report))
    yield from (_replies(variant) for variant in report.variants if variant.replies)
    yield from map(_probes, report.variants)


def _diagnosis(variant: AnyVariant) -> str:
    parts = [
        f"#### {_code(visible(variant.name))} failed",
        bullets([*sentences.causes(variant), *sentences.failures(variant, _FAILURES)]),
    ]
    if variant.advice:
        parts += ["What to try:", bullets([visible(advice)] for advice in variant.advice)]
    return "\n\n".join(parts)


def _replies(variant: AnyVariant) -> str:
    shown = replies.ranked(variant)[:_REPLIES]
    texts = [[shared + rest for _, shared, rest in replies.sides(reply)] for reply in shown]
    columns = [
        tables.Column("probe", "name", [visible(reply.probe) for reply in shown]),
        tables.Column("prompt", "name", [visible(reply.prompt) for reply in shown]),
        tables.Column("PyTorch", "text", [reference for reference, _ in texts]),
        tables.Column("package", "text", [package for _, package in texts]),
    ]
    partings = [(Name(visible(reply.probe)), ": ", *replies.parting(reply)) for reply in shown if reply.parting]
    parts = [
        f"{_code(visible(variant.name))}: {replies.matching(variant)} replies are the same as PyTorch's.",
        "<details><summary>Replies</summary>",
        table(columns),
        bullets(partings),
        "</details>",
    ]
    return "\n\n".join(filter(None, parts))


def _probes(variant: AnyVariant) -> str:
    shown = tables.worst_probes(variant, _PROBES)
    parts = [
        # Markdown is not read inside a summary, so no name can go there.
        f"{_code(visible(variant.name))}: {sentences.coverage(variant)}.",
        "<details><summary>Probes and limits</summary>",
        table(tables.probes(variant, shown)),
        tables.other_probes(variant, shown),
        f"{sentences.limits_of(variant)}.",
        "</details>",
    ]
    return "\n\n".join(filter(None, parts))


def table(columns: Sequence[tables.Column]) -> str:
    lines = [
        [column.heading, "--:" if column.kind == "number" else ":--", *(_cell(column, cell) for cell in column.cells)]
        for column in columns
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*lines, strict=True))


def _cell(column: tables.Column, cell: str) -> str:
    if column.kind == "number":
        return cell
    # A table is split at its pipes before its code spans are found.
    longest = _LONGEST_SENTENCE if column.kind == "text" else _LONGEST_NAME
    return _VERDICTS[cell] if column.kind == "verdict" else _code(cell, longest).replace("|", r"\|")


def bullets(lines: Iterable[Sentence]) -> str:
    return "\n".join(f"- {sentence(line)}" for line in lines)


def sentence(line: Sentence) -> str:
    text = "".join(_code(part) if isinstance(part, Name) else _prose(part) for part in line).strip(" ")
    # A number and a full stop would start a list.
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)


def _prose(text: str) -> str:
    """Our own words, which may quote a name: any word that could mean something to Markdown is set as code."""

    def replace(match: re.Match[str]) -> str:
        if match[1]:
            return _code(match[1], _LONGEST_SENTENCE) + match[0][len(match[1]) + 2 :]
        return match[0] if _PLAIN_WORD.fullmatch(match[0]) else _code(match[0], _LONGEST_SENTENCE)

    return _SPAN_OR_WORD.sub(replace, clipped(text, _LONGEST_SENTENCE))


def _code(text: str, longest: int = _LONGEST_NAME) -> str:
    text = clipped(text, longest) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if text.strip(" ") and text != text.strip("` ") else ""
    return f"{fence}{pad}{text}{pad}{fence}"
