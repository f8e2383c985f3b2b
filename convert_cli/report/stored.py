"""The report as JSON, which is the form that can be read back."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from convert_cli.errors import InputError
from convert_cli.parity.record import MEASURED_SCHEMA, SCHEMA, MeasuredVariant, Report, Variant

_VARIANTS = {SCHEMA: Variant, MEASURED_SCHEMA: MeasuredVariant}
_NEXT_STEP = "Give a file that `--report NAME.json` wrote."


def render(report: Report) -> str:
    fields = {"schema": report.schema, **_spell_non_finite(asdict(report))}
    return json.dumps(fields, indent=1, allow_nan=False) + "\n"


def read(path: Path) -> Report:
    from pydantic import Field, TypeAdapter, ValidationError, create_model

    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", _NEXT_STEP) from error
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}.", _NEXT_STEP) from error
    if not isinstance(fields, dict) or "schema" not in fields:
        raise InputError(f"{path} is not a report: it names no schema.", _NEXT_STEP)
    if fields["schema"] not in list(_VARIANTS):
        raise InputError(
            f"{path} has schema {fields['schema']!r}, and this version reads up to schema {max(_VARIANTS)}.",
            "Open it with the version of coreml-convert that wrote it.",
        )
    try:
        report = TypeAdapter(Report).validate_python(fields | {"variants": ()})
        # The schema tells the kind of variant, so an error names a field of that kind and not of the other.
        kind: Any = _VARIANTS[fields["schema"]]
        listed: Any = create_model("Listed", variants=(tuple[kind, ...], Field(min_length=1))).model_validate(fields)
        return replace(report, variants=listed.variants)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not a report: {place}: {first['msg']}.", _NEXT_STEP) from error


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _spell_non_finite(entry) for name, entry in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_spell_non_finite, value))
    # They become strings, because jq and JavaScript both hold that null is below any limit.
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
