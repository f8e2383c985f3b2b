"""The report for a terminal or a pipe. Every string is wrapped in Text, so that none is read as rich's markup."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from convert_cli.parity.record import AnyVariant, ComparedReply, Report
from convert_cli.report import numbers, replies, sentences, tables, views
from convert_cli.report.sentences import Name, Sentence
from convert_cli.report.text import clipped, visible

_PROBES = 12
_FAILURES = 5
_REPLIES, _LONGEST_PROMPT = 3, 200
_STYLES = {"pass": "bold green", "fail": "bold red"}


def render(report: Report) -> RenderableType:
    return Group(*_parts(report))


def _parts(report: Report) -> Iterator[RenderableType]:
    yield Text.assemble((visible(report.model), "bold"), " against PyTorch in fp32\n")
    if len(report.variants) == 1:
        yield from _probes(report.variants[0])
    else:
        yield _table(tables.variants(report))
    if shipping := tables.shipping(report):
        yield from (Text(), _table(shipping), Text(tables.on_shipping(report), "dim"))
    for variant in report.variants:
        yield from _differing_replies(variant)
        if variant.verdict == "fail":
            yield from _diagnosis(variant)
    if notes := sentences.notes(report):
        yield Text()
        yield from map(Text, notes)
    yield Text.assemble(
        "\n", (report.verdict.upper(), _STYLES[report.verdict]), f"  runtime: {sentences.runtime(report)}"
    )
    if choice := sentences.choice(report):
        yield _sentence(choice)


def _probes(variant: AnyVariant) -> Iterator[RenderableType]:
    shown = tables.worst_probes(variant, _PROBES)
    yield _ProbeTable(tables.probes(variant, shown))
    if others := tables.other_probes(variant, shown):
        yield Text(others, "dim")
    figures = views.of(variant).figures(variant)
    figures |= {"same replies": replies.matching(variant)} if variant.replies else {}
    yield Text(f"\n{visible(variant.name)}, {numbers.size(variant.bytes)}: {sentences.coverage(variant)}")
    yield Text(", ".join(f"{heading} {figure}" for heading, figure in figures.items()))


def _differing_replies(variant: AnyVariant) -> Iterator[RenderableType]:
    differing = [reply for reply in replies.ranked(variant) if reply.parting]
    for reply in differing[:_REPLIES]:
        title = visible(f"{variant.name}, {reply.probe}: ")
        yield Text.assemble("\n", (title, "bold"), clipped(visible(reply.prompt), _LONGEST_PROMPT))
        yield from (_side_by_side(reply), _sentence(replies.parting(reply)))
    if len(differing) > _REPLIES:
        yield Text(f"The HTML and JSON reports have the other {len(differing) - _REPLIES:,} that differ.", "dim")


def _side_by_side(reply: ComparedReply) -> Table:
    table = Table(box=None, pad_edge=False, expand=True, header_style="dim")
    for name, _, _ in replies.sides(reply):
        table.add_column(name, ratio=1, overflow="fold")
    table.add_row(*(Text.assemble(shared, (rest, "yellow")) for _, shared, rest in replies.sides(reply)))
    return table


def _diagnosis(variant: AnyVariant) -> Iterator[RenderableType]:
    yield Text.assemble("\n", (f"{visible(variant.name)} failed", _STYLES["fail"]))
    yield _bullets([*sentences.causes(variant), *sentences.failures(variant, _FAILURES)])
    if variant.advice:
        yield Text("What to try", "bold")
        yield _bullets([visible(advice)] for advice in variant.advice)


@dataclass(frozen=True)
class _ProbeTable:
    """One table where it fits, and otherwise the tokens above the numbers."""

    columns: Sequence[tables.Column]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        whole = _table(self.columns)
        if console.measure(whole, options=options.update_width(options.max_width + 1)).maximum <= options.max_width:
            yield whole
            return
        yield _table([column for column in self.columns if column.kind in ("name", "token")])
        yield Text()
        yield _table([column for column in self.columns if column.kind != "token"])


def _table(columns: Sequence[tables.Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(column.heading, justify="right" if column.kind == "number" else "left", overflow="fold")
    styled = [[Text(cell, _STYLES[cell] if one.kind == "verdict" else "") for cell in one.cells] for one in columns]
    for row in zip(*styled, strict=True):
        table.add_row(*row)
    return table


def _bullets(lines: Iterable[Sentence]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row(Text("-"), _sentence(line))
    return grid


def _sentence(line: Sentence) -> Text:
    return Text.assemble(*((part, "cyan" if isinstance(part, Name) else "") for part in line))
