"""A back end begins at the planned graph. It writes it for one of Apple's runtimes, and reads, lints and runs that."""

from pathlib import Path
from typing import Any

from convert_cli.backends.backend import Backend
from convert_cli.backends.coreml import CoreMLBackend
from convert_cli.coreai import installation
from convert_cli.package import filenames
from convert_cli.settings import Settings


def of(settings: Settings) -> Backend[Any]:
    return _core_ai() if settings.is_core_ai else CoreMLBackend()


def at(path: Path) -> Backend[Any]:
    """The back end whose output is at `path`."""
    return _core_ai() if filenames.is_core_ai(path) else CoreMLBackend()


def _core_ai() -> Backend[Any]:
    """Core ML works without Apple's packages for Core AI, so they are imported only here."""
    installation.check()
    from convert_cli.backends.coreai import CoreAIBackend

    return CoreAIBackend()
