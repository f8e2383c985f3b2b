"""Puts a package and its tokenizer in place whole or not at all, and never over anything that is not ours."""

import ctypes
import fcntl
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from convert_cli.errors import InputError
from convert_cli.package import layout

# In each folder of ours that is not a package: the names of the files that we wrote there.
_INVENTORY = ".coreml-convert.json"
_OUR_METADATA = b"coreml-convert.format"
_PREVIOUS = "previous"


@dataclass(frozen=True)
class Staging:
    """A folder beside the destination, held by this process."""

    folder: Path
    destination: Path

    @property
    def package(self) -> Path:
        return self.folder / self.destination.name

    def publish(self, passed: bool) -> Path:
        """Returns where the package went."""
        target = self.destination if passed else layout.failed(self.destination)
        is_split = layout.is_split(self.package)
        listed = self.package if is_split else layout.tokenizer_of(self.package)
        (listed / _INVENTORY).write_text(json.dumps(sorted(map(str, _files(listed)))))
        _refuse_strangers(target, is_split)
        for file in (folder / name for folder in {self.package, listed} for name in _files(folder)):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        with _uninterrupted():
            if not is_split:
                self._replace(listed, layout.tokenizer_beside(target))
            self._replace(self.package, target)
        return target

    def _replace(self, new: Path, old: Path) -> None:
        if old.exists() and _exchange(new, old):
            return
        if old.exists():
            (self.folder / _PREVIOUS).mkdir(exist_ok=True)
            old.rename(self.folder / _PREVIOUS / old.name)
        new.rename(old)

    def clear(self) -> None:
        """Removes what a run left here, after putting back what it had moved aside and not replaced."""
        for moved in self.folder.glob(f"{_PREVIOUS}/*"):
            if not self.folder.with_name(moved.name).exists():
                moved.rename(self.folder.with_name(moved.name))
        for leftover in self.folder.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


@contextmanager
def staged(destination: Path, is_split: bool = False) -> Iterator[Staging]:
    if destination.name in ("", ".."):
        raise InputError(f"{destination} cannot be replaced.", "Give -o the name of a new folder.")
    if destination.suffix != layout.SUFFIX and not is_split:
        raise InputError(f"{destination} does not end in {layout.SUFFIX}, as Core ML requires.", "Give -o such a name.")
    if destination.is_symlink():
        destination = destination.resolve()
    staging = Staging(destination.with_name(f".{destination.name}.partial"), destination)
    try:
        for target in (destination, layout.failed(destination)):
            _refuse_strangers(target, is_split)
        staging.folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(staging.folder, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}.", "Give -o another path.") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock), staging.folder.stat()):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError) as error:
            raise InputError(
                f"Another run is writing {destination}.", "Wait for it, or give -o another path."
            ) from error
        staging.clear()
        try:
            yield staging
        finally:
            staging.clear()
            staging.folder.rmdir()
    finally:
        os.close(lock)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits. Python runs a signal's handler in the main thread, whichever thread the signal came to."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    caught: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in caught:
            signal.raise_signal(pending)


def _files(folder: Path) -> set[Path]:
    found = (path for path in folder.rglob("*") if not path.is_dir() and path.name != ".DS_Store")
    return {path.relative_to(folder) for path in found}


def _refuse_strangers(target: Path, is_split: bool) -> None:
    for folder in [target] if is_split else [target, layout.tokenizer_beside(target)]:
        ours = _package_files(folder) or _listed_files(folder)
        if folder.exists() and (not folder.is_dir() or (not ours and any(folder.iterdir()))):
            raise InputError(
                f"{folder} exists, and coreml-convert did not make it.", "Move it, or give -o another path."
            )
        if added := sorted(_files(folder) - ours):
            raise InputError(f"{folder / added[0]} would be lost.", "Move it, or give -o another path.")


def _package_files(package: Path) -> set[Path]:
    model = package / layout.MODEL
    is_ours = model.is_file() and _OUR_METADATA in model.read_bytes()
    return {layout.MANIFEST, layout.MODEL, layout.WEIGHTS} if is_ours else set()


def _listed_files(folder: Path) -> set[Path]:
    try:
        return {Path(_INVENTORY), *map(Path, json.loads((folder / _INVENTORY).read_bytes()))}
    except (OSError, ValueError, TypeError):
        return set()


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the file system can. Python has no call for it."""
    libc, swap, here = ctypes.CDLL(None), 2, -100
    if sys.platform == "darwin":
        return libc.renamex_np(bytes(first), bytes(second), swap) == 0
    return hasattr(libc, "renameat2") and libc.renameat2(here, bytes(first), here, bytes(second), swap) == 0
