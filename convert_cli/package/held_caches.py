"""The caches that a static package leaves to its caller, as its metadata and its manifest describe them."""

from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from convert_cli.errors import InputError
from convert_cli.package.reader import Package

KEY = "coreml-convert.caches"


@dataclass(frozen=True)
class HeldCache:
    """The caller gives `input` on every call, and afterwards copies the real tokens' rows of `output` into it.

    Both are fp16 `[1, heads, rows, width]`. The token at position p belongs in row `p % slots`.
    """

    input: str
    output: str
    slots: int


_LIST = TypeAdapter(tuple[HeldCache, ...])


def entries(caches: tuple[HeldCache, ...]) -> dict[str, str]:
    return {KEY: _LIST.dump_json(caches).decode()} if caches else {}


def of(package: Package) -> tuple[HeldCache, ...]:
    """Each package of a folder lists the caches of all."""
    try:
        return _LIST.validate_json(package.metadata.get(KEY, "[]"))
    except ValidationError as error:
        raise InputError(f"The metadata of {package.path} is damaged (caches).", "Convert it again.") from error
