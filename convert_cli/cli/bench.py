"""`convert bench`: prints its results as Markdown, to be pasted into a bug report."""

import sys
from typing import TYPE_CHECKING, Any

import click

from convert_cli.cli import console, options
from convert_cli.errors import InputError
from convert_cli.jobs import noise
from convert_cli.report.text import visible
from convert_cli.settings import COMPUTE_UNITS
from convert_cli.textfile import expanded

if TYPE_CHECKING:
    from convert_cli.jobs.bench import Bench, Result

_HEADINGS = (
    "compute units",
    "result",
    "load",
    "mean KL",
    "error",
    "prompt tok/s",
    "decode tok/s",
    "calls/s",
    "memory",
    "ops",
)


@click.command()
@options.package
@click.option(
    "--compute-units",
    "units",
    type=click.Choice(COMPUTE_UNITS, case_sensitive=False),
    multiple=True,
    metavar="NAME",
    help="Try only cpu-and-gpu, cpu-only, cpu-and-ne or all. Repeatable.",
)
@click.option(
    "--timeout", type=click.IntRange(1), default=900, metavar="SECONDS", show_default=True, help="For each choice."
)
@options.trust
@options.verbose
def command(package: str, units: tuple[str, ...], timeout: int, trust_remote_code: bool, verbose: bool) -> int:
    """On a Mac, try a package with each choice of compute units."""
    if sys.platform != "darwin":
        raise InputError(
            "`convert bench` runs Core ML, and this is not a Mac.", "`convert verify` checks a package on any machine."
        )
    with console.progress() as progress, noise.libraries(verbose):
        from convert_cli.jobs.bench import bench

        done = bench(expanded(package), units or COMPUTE_UNITS, timeout, trust_remote_code, progress)
    click.echo(markdown(done))
    passing = {result.part for result in done.results if not result.failure}
    return 0 if all(result.part in passing for result in done.results) else console.GATE_FAILED


def markdown(done: "Bench") -> str:
    """Names and error messages go in a code block, so that they stay text."""
    columns = [column for column in zip(_HEADINGS, *map(_row, done.results), strict=True) if any(column[1:])]
    rows = list(zip(*columns, strict=True))
    widths = [max(map(len, column)) for column in columns]
    rows.insert(1, tuple("-" * width for width in widths))
    table = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    failures = [f"{_name(result)}: {result.failure}" for result in done.results if result.failure]
    return "\n".join([*table, "", *(f"    {visible(line)}" for line in (*done.setting, *failures))])


def _name(result: "Result") -> str:
    return result.compute_units + f", {result.part}" * bool(result.part)


def _row(result: "Result") -> tuple[str, ...]:
    def shown(value: Any, form: str) -> str:
        return "" if value is None else form.format(value)

    return (
        _name(result),
        "pass" if not result.failure else "does not load" if result.load_seconds is None else "fail",
        shown(result.load_seconds, "{:.1f} s"),
        shown(result.mean_kl, "{:.1e}"),
        shown(result.error, "{:.1e}"),
        shown(result.prompt_tokens_per_second, "{:,.0f}"),
        shown(result.decode_tokens_per_second, "{:,.1f}"),
        shown(result.calls_per_second, "{:,.1f}"),
        shown(result.memory_bytes and result.memory_bytes / 1e6, "{:,.0f} MB"),
        ", ".join(f"{device} {count:,}" for device, count in result.ops.items()),
    )
