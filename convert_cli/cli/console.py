"""The terminal: results on stdout, progress and errors on stderr."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from convert_cli.parity.record import Report
from convert_cli.progress import Progress
from convert_cli.report.text import visible

GATE_FAILED = 1
# In a log, a stage that lasts says how far it is this often.
_LOG_SECONDS = 20


def say(line: str, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(Text(visible(line), style), soft_wrap=True)


def facts(rows: Iterable[tuple[str, list[str]]]) -> None:
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for title, lines in rows:
        grid.add_row(Text(title), Text("\n".join(map(visible, lines))))
    Console().print(grid)


def show(report: Report) -> int:
    """Returns the exit status."""
    from convert_cli.report import terminal

    Console().print(terminal.render(report))
    return 0 if report.verdict == "pass" else GATE_FAILED


@contextmanager
def progress() -> Iterator[Progress]:
    """A live bar on a terminal, with a line left for each finished stage. Elsewhere, a line now and then."""
    from rich import progress as bars

    console = Console(stderr=True)
    live = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )
    current, began, logged, task = "", 0.0, 0.0, None

    def finish() -> None:
        if task is not None:
            live.remove_task(task)
            if console.is_interactive:
                console.print(Text(f"{time.monotonic() - began:5.1f} s  {visible(current)}", "dim"))

    def report(stage: str, done: float = 0, total: float | None = None) -> None:
        nonlocal current, began, logged, task
        if stage != current or task is None:
            finish()
            current, began, task = stage, time.monotonic(), live.add_task(visible(stage), total=None)
            logged = began
            if not console.is_interactive:
                say(stage, stderr=True)
        elif total and not console.is_interactive and (now := time.monotonic()) - logged >= _LOG_SECONDS:
            logged = now
            say(f"{stage}: {done / total:.0%} after {now - began:.0f} s", stderr=True)
        live.update(task, completed=done, total=total)

    if not console.is_interactive:
        yield report
        return
    with live:
        yield report
        finish()
