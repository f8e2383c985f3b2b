"""Reads the small text files that users write."""

from pathlib import Path

from convert_cli.errors import InputError


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    if len(text.encode()) > most_bytes:
        raise InputError(f"{path} is larger than the limit of {most_bytes / (1 << 20):g} MB.")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    return text
