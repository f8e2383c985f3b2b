"""Checks options against their annotations with pydantic, and words what it finds as the command line's errors."""

import difflib
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from convert_cli.errors import InputError

_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "string_too_short": "more than empty text",
    **dict.fromkeys(("tuple_type", "missing", "too_long"), "written in pairs"),
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
}


@dataclass(frozen=True, eq=False)
class OneOf:
    """Annotates a name that may be written in any case."""

    choices: Collection[str]
    # What an error calls it.
    noun: str

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(self._chosen)

    def _chosen(self, value: object) -> str:
        if str(value).lower() not in self.choices:
            raise InputError(f"There is no {self.noun} {value!r}.", suggestion(str(value), self.choices))
        return str(value).lower()


def flag(option: str) -> str:
    """How the command line spells an option."""
    return f"--{option.replace('_', '-')}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."


def validate(options: Any) -> None:
    """Gives each field of a frozen dataclass its checked value. Defaults alone do not import pydantic."""
    for field in fields(options):
        if (value := getattr(options, field.name)) is not field.default:
            object.__setattr__(options, field.name, _checked(field.name, field.type, value))


def _checked(name: str, annotation: Any, value: object) -> Any:
    from pydantic import ValidationError

    try:
        return _adapter(annotation).validate_python(str(value) if isinstance(value, Path) else value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        expected = _EXPECTED.get(first["type"], "of another form").format(**first.get("ctx", {}))
        raise InputError(
            f"{flag(name)} must be {expected}, not {first['input']!r}.",
            "Write it without quotes."
            * (isinstance(value, str) and first["type"] in ("bool_type", "int_type", "float_type")),
        ) from error


@functools.cache
def _adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)
