"""Puts a package, its tokenizer and its card in place together or not at all.

No system call swaps several paths at once. So the old tokenizer and card are moved aside, the package is swapped, and
the new ones are moved in: a package never lies beside another package's tokenizer. If a run is killed in between, the
next one sees whether the package was swapped, and completes the change or undoes it.
"""

import ctypes
import fcntl
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from convert_cli.errors import InputError
from convert_cli.package import filenames, ownership

# In the staging folder: what was moved aside, what is to be moved in, and the inode number of the new package.
_PREVIOUS, _NEXT, _INODE = "previous", ".next", ".inode"


@dataclass(frozen=True)
class Staging:
    """A folder beside the destination, held by this process."""

    folder: Path
    destination: Path
    # What `publish` has to tell the user.
    notes: list[str] = field(default_factory=list)

    @property
    def package(self) -> Path:
        return self.folder / self.destination.name

    def publish(self, passed: bool) -> Path:
        """Returns where the package went. Its tokenizer goes with it, and any card at `filenames.card_of`."""
        target = self.destination if passed else filenames.failed(self.destination)
        try:
            outgoing = self._prepare(target)
            for file in (self.folder / name for name in ownership.files(self.folder)):
                if not file.is_symlink():
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
            with _uninterrupted():
                try:
                    self._swap(target, outgoing)
                finally:
                    self._settle()
        except OSError as error:
            raise InputError(f"{target} cannot be replaced: {error.strerror}.", "Give -o another path.") from error
        return target

    def _prepare(self, target: Path) -> list[Path]:
        """Gathers what goes beside the package under its final name. Returns what has to make way."""
        is_folder, card = filenames.is_folder(self.package), filenames.card_of(self.package)
        ownership.check_replaceable(target, is_folder)
        if card.exists():
            ownership.sign_card(card)
        for name in (_PREVIOUS, _NEXT):
            (self.folder / name).mkdir()
        if is_folder:
            self.notes.extend(ownership.take_over(target, self.package))
            return []
        if (compiled := target.with_suffix(ownership.COMPILED[0])).exists():
            self.notes.append(f"{compiled} is not of this package. Compile it again, or an app may load the old model.")
        outgoing, incoming = [], self.folder / _NEXT / target.name
        old_tokenizer, old_card = filenames.tokenizer_beside(target), filenames.card_beside(target)
        tokenizer = filenames.tokenizer_of(self.package)
        self.notes.extend(ownership.take_over(old_tokenizer, tokenizer))
        # The tokenizer seldom changes, and then it can stay where it is.
        if not ownership.same_files(old_tokenizer, tokenizer):
            tokenizer.rename(filenames.tokenizer_beside(incoming))
            outgoing.append(old_tokenizer)
        if card.exists() and old_card.exists() and not ownership.is_signed(old_card):
            self.notes.append(ownership.keep_copy(old_card, target.parent, incoming.parent))
        if card.exists() or ownership.is_signed(old_card):
            outgoing.append(old_card)
        if card.exists():
            card.rename(filenames.card_beside(incoming))
        return outgoing

    def _swap(self, target: Path, outgoing: list[Path]) -> None:
        # The record appears by a rename, so that a kill cannot leave half of it.
        record = self.folder / f"{_INODE}.partial"
        record.write_text(str(self.package.stat().st_ino))
        record.rename(self.folder / _INODE)
        for old in filter(os.path.lexists, outgoing):
            old.rename(self.folder / _PREVIOUS / old.name)
        if target.exists():
            if _exchange(self.package, target):
                return
            target.rename(self.folder / _PREVIOUS / target.name)
        self.package.rename(target)

    def _settle(self) -> None:
        """Moves in what belongs with the package that is in place: the new files if it was swapped, else the old."""
        record = self.folder / _INODE
        inode = str(self.package.stat().st_ino) if self.package.exists() else None
        is_swapped = record.is_file() and record.read_text() != inode
        waiting = self.folder.glob(f"{_NEXT if is_swapped else _PREVIOUS}/*")
        for path in sorted(waiting, key=lambda path: path.suffix == filenames.SUFFIX):
            if not os.path.lexists(self.folder.with_name(path.name)):
                path.rename(self.folder.with_name(path.name))

    def clear(self) -> None:
        """Removes what a run left here, after completing or undoing a swap that it had begun."""
        self._settle()
        # These two go first, because the other files tell which of them would have to be moved in.
        for leftover in sorted(self.folder.iterdir(), key=lambda path: path.name not in (_PREVIOUS, _NEXT)):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


@contextmanager
def staged(destination: Path, is_folder: bool = False) -> Iterator[Staging]:
    if destination.name in ("", ".."):
        raise InputError(f"{destination} cannot be replaced.", "Give -o the name of a new folder.")
    if destination.suffix != filenames.SUFFIX and not is_folder:
        raise InputError(
            f"{destination} does not end in {filenames.SUFFIX}, as Core ML requires.", "Give -o such a name."
        )
    if destination.suffix in (filenames.SUFFIX, filenames.ASSET_SUFFIX) and is_folder:
        raise InputError(
            f"These options write a folder, and {destination} would be taken for one model.",
            f"Give -o {destination.with_suffix(filenames.SPLIT_SUFFIX)}, "
            f"or for Core AI {destination.with_suffix(filenames.BUNDLE_SUFFIX)}.",
        )
    if destination.is_symlink():
        destination = destination.resolve()
    staging = Staging(destination.with_name(f".{destination.name}.partial"), destination)
    try:
        for target in (destination, filenames.failed(destination)):
            ownership.check_replaceable(target, is_folder)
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


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the file system can. Python has no call for it."""
    libc, swap, here = ctypes.CDLL(None), 2, -100
    if sys.platform == "darwin":
        return libc.renamex_np(bytes(first), bytes(second), swap) == 0
    return hasattr(libc, "renameat2") and libc.renameat2(here, bytes(first), here, bytes(second), swap) == 0
