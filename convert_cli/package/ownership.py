"""Tells the files that a conversion wrote from those that the user added, so that replacing it loses none of theirs."""

import filecmp
import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

from convert_cli.errors import InputError
from convert_cli.package import filenames

# In each folder of ours that is not a package: the files that we wrote there, with the digests of the small ones.
_INVENTORY = ".coreml-convert.json"
_OUR_METADATA = b"coreml-convert.format"
# Xcode writes these into a package that it opens. They describe the old model, so they go with it.
_FROM_XCODE = ("Metadata.json", "FeatureDescriptions.json")
# What Apple's compilers make of a package and of an asset.
COMPILED = (".mlmodelc", ".aimodelc")
_MOVE_IT = "Move it, or give -o another path."


def files(folder: Path) -> set[Path]:
    """By their paths from the folder, without what Finder and Xcode add."""
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if (path.is_symlink() or not path.is_dir())
        and not (path.name == ".DS_Store" or path.name.startswith("._"))
        and not (path.name in _FROM_XCODE and path.parent.name == filenames.AUTHOR)
    }


def same_files(first: Path, second: Path) -> bool:
    names = files(first)
    return names == files(second) and len(filecmp.cmpfiles(first, second, names, shallow=False)[0]) == len(names)


def check_replaceable(target: Path, is_folder: bool) -> None:
    if not is_folder and filenames.card_beside(target).is_dir():
        raise InputError(f"{filenames.card_beside(target)} exists, and coreml-convert did not make it.", _MOVE_IT)
    for folder in filter(Path.exists, [target] if is_folder else [target, filenames.tokenizer_beside(target)]):
        if not folder.is_dir() or (files(folder) and not _ours(folder)):
            raise InputError(f"{folder} exists, and coreml-convert did not make it.", _MOVE_IT)
        for added in (folder / name for name in sorted(files(folder) - _ours(folder))):
            for compiled in (path for path in added.parents if path.parent == folder and path.suffix in COMPILED):
                raise InputError(f"{compiled} is of the old model, and an app may load it.", "Delete it first.")
            if any(
                part.endswith((filenames.SUFFIX, filenames.ASSET_SUFFIX))
                for part in added.relative_to(folder.parent).parent.parts
            ):
                raise InputError(f"{added} would be lost.", _MOVE_IT)
        if not all(os.access(inner, os.W_OK) and Path(inner).stat().st_mode & 0o222 for inner, _, _ in os.walk(folder)):
            raise InputError(f"{folder} is write-protected.", "Make it writable, or give -o another path.")


def take_over(old: Path, new: Path) -> list[str]:
    """Lists the files in `new` as ours, and copies in those that the user added to `old`. Returns any notes."""
    (new / _INVENTORY).write_text(json.dumps({str(name): _digest(new, name) for name in sorted(files(new))}))
    added = sorted(files(old) - _ours(old))
    clashing = [name for name in added if (new / name).exists()]
    for name in added:
        if name not in clashing:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old / name, new / name, follow_symlinks=False)
    return [keep_copy(old / name, (old / name).parent, (new / name).parent) for name in clashing]


def keep_copy(file: Path, home: Path, staged: Path) -> str:
    """Copies a user's file, whose name we need, to a free name in `staged`. That folder's files will go to `home`."""
    names = (f"{file.stem}.edited{f'-{number}' * (number > 1)}{file.suffix}" for number in itertools.count(1))
    name = next(name for name in names if not os.path.lexists(home / name))
    shutil.copy2(file, staged / name, follow_symlinks=False)
    return f"Your own {file.name} is kept as {home / name}."


def sign_card(card: Path) -> None:
    """Ends the card with a comment that holds its digest, by which an edit can be seen later."""
    text = card.read_bytes().rstrip(b"\n") + b"\n\n"
    card.write_bytes(text + _signature(text))


def is_signed(card: Path) -> bool:
    content = card.read_bytes() if card.is_file() else b""
    return content.endswith(_signature(content[: -len(_signature(b""))]))


def _signature(text: bytes) -> bytes:
    return f"<!-- coreml-convert {hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _digest(folder: Path, name: Path) -> str | None:
    """Models are too large to read again, and a card has a signature of its own."""
    unread = (*filenames.SUFFIXES, filenames.ASSET_SUFFIX, filenames.CARD_SUFFIX)
    if name.parts[0].endswith(unread) or not (folder / name).is_file():
        return None
    return hashlib.sha256((folder / name).read_bytes()).hexdigest()[:16]


def _ours(folder: Path) -> set[Path]:
    model = folder / filenames.MODEL
    if model.is_file() and _OUR_METADATA in model.read_bytes():
        return {filenames.MANIFEST, filenames.MODEL, filenames.WEIGHTS}
    try:
        written = json.loads((folder / _INVENTORY).read_bytes())
        # Format 1 lists the names alone.
        digests = written if isinstance(written, dict) else {}
        unedited = (name for name in written if digests.get(name) in (None, _digest(folder, Path(name))))
        listed = {Path(_INVENTORY), *map(Path, unedited)}
    except (OSError, ValueError, TypeError):
        return set()
    return {name for name in listed if not name.name.endswith(filenames.CARD_SUFFIX) or is_signed(folder / name)}
