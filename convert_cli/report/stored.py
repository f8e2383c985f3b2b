"""The report as JSON, which is the form that can be read back."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from convert_cli.errors import InputError
from convert_cli.parity.record import SCHEMA, Report

_NEXT_STEP = "Give a file that `--report NAME.json` wrote."


def render(report: Report) -> str:
    fields = {"schema": report.schema, **asdict(report, dict_factory=_spell_non_finite)}
    return json.dumps(fields, indent=1, allow_nan=False) + "\n"


def read(path: Path) -> Report:
    from pydantic import TypeAdapter, ValidationError

    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", _NEXT_STEP) from error
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}.", _NEXT_STEP) from error
    if not isinstance(fields, dict) or "schema" not in fields:
        raise InputError(f"{path} is not a report: it names no schema.", _NEXT_STEP)
    if fields["schema"] != SCHEMA:
        raise InputError(
            f"{path} has schema {fields['schema']!r}, and this version reads schema {SCHEMA}.",
            "Open it with the version of coreml-convert that wrote it.",
        )
    try:
        return TypeAdapter(Report).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not a report: {place}: {first['msg']}.", _NEXT_STEP) from error


def _spell_non_finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    # Strings, because jq and JavaScript both hold that null is below any limit.
    return {
        name: json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields
    }
