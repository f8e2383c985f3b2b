"""The files that a job writes beside its result: checked before the work, and written whole."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from convert_cli.errors import InputError
from convert_cli.package import filenames
from convert_cli.parity.record import Report
from convert_cli.report import files
from convert_cli.textfile import expanded

Paths = str | Path | Iterable[str | Path]


def report_paths(reports: Paths, inputs: Sequence[str | Path]) -> list[Path]:
    paths = list(map(expanded, [reports] if isinstance(reports, str | Path) else reports))
    for path in paths:
        files.check(path)
        check_writable(path, inputs)
    return paths


def check_writable(path: Path, inputs: Sequence[str | Path]) -> None:
    """`inputs` are the files and folders that the job reads."""
    target = path.resolve()
    is_input = path.exists() and any(target.is_relative_to(expanded(given).resolve()) for given in inputs)
    if is_input:
        raise InputError(f"{path} is among the files that this command reads, and would be lost.", "Give another path.")
    if any(folder.suffix in (*filenames.SUFFIXES, filenames.ASSET_SUFFIX, ".tokenizer") for folder in target.parents):
        raise InputError(f"{path} lies inside a package or its tokenizer.", "Give another path.")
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
