"""The files that a job writes beside its result: checked before the work, and written whole."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from convert_cli.errors import InputError
from convert_cli.parity.record import Report
from convert_cli.report import files

Paths = str | Path | Iterable[str | Path]


def report_paths(reports: Paths, prompts: str | None) -> list[Path]:
    paths = [Path(reports)] if isinstance(reports, str | Path) else list(map(Path, reports))
    for path in paths:
        files.check(path)
        check_writable(path, prompts)
    return paths


def check_writable(path: Path, prompts: str | None) -> None:
    if prompts and path.resolve() == Path(prompts).resolve():
        raise InputError(f"{path} holds the prompts, and would be overwritten.", "Give another path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Give the path of a file.")
    with _explained(path):
        tempfile.TemporaryFile(dir=next(folder for folder in path.resolve().parents if folder.exists())).close()


def write(path: Path, content: bytes) -> None:
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    with _explained(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_reports(report: Report, paths: list[Path]) -> None:
    for path in paths:
        write(path, files.render(report, path).encode())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.", "Give another path.") from error
