"""Keeps calibration's results between conversions, in the user's cache folder.

A job works on files in its own scratch folder, and the cache only holds copies. So another process may replace or
remove any of them at any time, and a cache that is missing, read-only, full or damaged only costs time.
"""

import functools
import hashlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import torch
import transformers

from convert_cli.errors import InputError
from convert_cli.version import __version__

FOLDER_VARIABLE, LIMIT_VARIABLE = "COREML_CONVERT_CACHE", "COREML_CONVERT_CACHE_GB"
_DEFAULT_GIGABYTES = "10"
# Nothing is kept that would leave less than this on the cache's disk, beyond what the job itself needs.
_SPARE_BYTES = 1 << 30
_DIGEST_BYTES = 32
# A result, or a copy that is still being written or was interrupted. No other file is ever removed.
_OURS = re.compile(r"[0-9a-f]{64}(\w+\.partial)?")

T = TypeVar("T")


@functools.cache
def _software() -> bytes:
    """An edited checkout keeps its version, so the source of this stage counts too."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + f"{__version__} {torch.__version__} {transformers.__version__}".encode()).digest()


def key(*parts: object) -> str:
    """Each part must be told apart by its `repr`."""
    return hashlib.sha256(_software() + repr(parts).encode()).hexdigest()


def _limit() -> float:
    given = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given) * 1e9
    raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {given!r}.", "0 turns the cache off.")


class KeptResults:
    """A job's results, by key."""

    def __init__(self, scratch: Path, needed_bytes: int = 0) -> None:
        """`needed_bytes` is how much the job will write besides, perhaps on the same disk."""
        base = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("coreml-convert")
        self._scratch, self._cache = scratch, Path(base).expanduser() / "calibration"
        self._limit, self._needed = _limit(), needed_bytes
        # How much may be added before the cache is measured again.
        self._room = 0.0
        self.is_cache_used = False

    @property
    def place(self) -> str:
        """The cache's folder, for a note. Notes end up in reports, so it does not name the user."""
        if os.environ.get(FOLDER_VARIABLE):
            return f"${FOLDER_VARIABLE}/{self._cache.name}"
        return str(
            "~" / self._cache.relative_to(Path.home()) if self._cache.is_relative_to(Path.home()) else self._cache
        )

    def path(self, key: str) -> Path:
        return self._scratch / key

    def has(self, key: str) -> bool:
        """Whether the result is at `path(key)`, once it has been fetched if need be."""
        if self._limit and not self.path(key).exists():
            try:
                self._fetch(key)
            except (OSError, ValueError):
                self.path(key).unlink(missing_ok=True)
        return self.path(key).exists()

    def load(self, key: str) -> Any:
        return torch.load(self.path(key), weights_only=True)

    def save(self, key: str, value: Any) -> None:
        # torch reports a full disk as a RuntimeError if it opens the file itself.
        with self.path(key).open("wb") as file:
            torch.save(value, file)
        self.keep(key)

    def computed(self, key: str, compute: Callable[[], T]) -> T:
        if not self.has(key):
            self.save(key, compute())
        return self.load(key)

    def keep(self, key: str) -> None:
        """Copies the file at `path(key)` to the cache, if there is room."""
        size = self.path(key).stat().st_size + _DIGEST_BYTES
        if size <= self._limit:
            with suppress(OSError):
                # The results tell something of the model and of the text, which may be private.
                self._cache.mkdir(0o700, parents=True, exist_ok=True)
                self._make_room(size)
                if shutil.disk_usage(self._cache).free > size + self._needed + _SPARE_BYTES:
                    self._store(key)

    def _store(self, key: str) -> None:
        handle, partial = tempfile.mkstemp(".partial", key, self._cache)
        try:
            with os.fdopen(handle, "wb") as copy, self.path(key).open("rb") as file:
                copy.write(_digest(key, self.path(key)))
                shutil.copyfileobj(file, copy)
            Path(partial).replace(self._cache / key)
            self.is_cache_used = True
        finally:
            Path(partial).unlink(missing_ok=True)

    def _fetch(self, key: str) -> None:
        with (self._cache / key).open("rb") as copy, self.path(key).open("wb") as file:
            digest = copy.read(_DIGEST_BYTES)
            shutil.copyfileobj(copy, file)
        if digest != _digest(key, self.path(key)):
            raise ValueError("The copy is damaged.")
        self.is_cache_used = True
        with suppress(OSError):
            os.utime(self._cache / key)

    def _make_room(self, size: int) -> None:
        """Removes the results that were used longest ago."""
        if size > self._room:
            files = []
            for file in filter(lambda file: _OURS.fullmatch(file.name), self._cache.iterdir()):
                with suppress(FileNotFoundError):
                    files.append((file.stat().st_mtime_ns, file.stat().st_size, file))
            room = self._limit - sum(taken for _, taken, _ in files)
            # Another process may be adding to the cache too, so it is measured again after a small part of the limit.
            step = max(size, self._limit / 100)
            for _, taken, file in sorted(files):
                if room < step:
                    file.unlink(missing_ok=True)
                    room += taken
            self._room = step
        self._room -= size


def _digest(key: str, path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(key.encode())).digest()
