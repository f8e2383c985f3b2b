"""A back end begins at the planned graph. It writes it for one of Apple's runtimes, and reads, lints and runs that."""

from pathlib import Path
from typing import Any

from convert_cli.backends.backend import Backend
from convert_cli.backends.coreml import CoreML
from convert_cli.settings import Settings


def of(settings: Settings) -> Backend[Any]:
    return CoreML()


def at(path: Path) -> Backend[Any]:
    """The back end whose output is at `path`."""
    return CoreML()
