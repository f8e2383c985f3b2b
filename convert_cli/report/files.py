"""Reports as files. The extension picks the form, and a form's libraries load only when it is asked for."""

from importlib import import_module
from pathlib import Path

from convert_cli.errors import InputError
from convert_cli.parity.record import Report

_FORMS = {".json": "stored", ".md": "markdown", ".html": "page", ".xml": "junit"}


def check(path: str | Path) -> None:
    """Refuse a name that picks no form, before any work is done."""
    if Path(path).suffix.lower() not in _FORMS:
        raise InputError(
            f"{path} does not name a form of report.", "End the name with .json, .md, .html or .xml (JUnit)."
        )


def render(report: Report, path: str | Path) -> str:
    """The text of the file, to be written as UTF-8."""
    check(path)
    return import_module(f"convert_cli.report.{_FORMS[Path(path).suffix.lower()]}").render(report)


def load(path: str | Path) -> Report:
    """Read a report that was stored as JSON."""
    from convert_cli.report import stored

    return stored.read(Path(path))
