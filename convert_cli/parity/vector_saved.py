"""The reference's vectors as one safetensors file, to verify against without the model."""

import json
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel

from convert_cli.parity import saved
from convert_cli.parity.saved_schema import FORMAT, Inputs, StoredResults
from convert_cli.parity.vector_reference import Cases, Results, Vectors


class _Header(BaseModel):
    format: int
    form: str
    given: Cases
    # By the prefix of their tensors' names.
    sets: dict[str, StoredResults]
    inputs: Inputs


def serialise(results: Results, form: str, inputs: Inputs) -> bytes:
    sets = {"": results.original} | ({"quantised.": results.quantised} if results.quantised else {})
    tensors = {f"{prefix}vectors": one.vectors for prefix, one in sets.items()}
    tensors |= {f"{prefix}sketch.{path}": x for prefix, one in sets.items() for path, x in one.sketches.items()}
    stored = {prefix: StoredResults(fingerprint=one.fingerprint, peaks=one.peaks) for prefix, one in sets.items()}
    header = _Header(format=FORMAT, form=form, given=results.given, sets=stored, inputs=inputs)
    return safetensors.torch.save(tensors, {saved.KEY: json.dumps(header.model_dump())})


def load(path: Path, form: str) -> tuple[Results, Inputs]:
    with saved.opened(path, form) as (stored, tensors):
        header = _Header.model_validate(stored)
        sets = {
            prefix: Vectors(
                one.fingerprint,
                tensors[f"{prefix}vectors"],
                {path: tensors[name] for path in one.peaks if (name := f"{prefix}sketch.{path}") in tensors},
                one.peaks,
            )
            for prefix, one in header.sets.items()
        }
        return Results(header.given, sets[""], sets.get("quantised."), is_saved=True), header.inputs
