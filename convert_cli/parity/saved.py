"""The reference's results as one small safetensors file, to verify against without the model.

Each position keeps 128 logits: at least its 64 largest, its smallest, the next token's, and a spread of the rest.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from convert_cli import tasks
from convert_cli.errors import InputError
from convert_cli.parity.reference import Expected, Reference
from convert_cli.parity.saved_schema import FORMAT, Header, Inputs
from convert_cli.settings import Settings
from convert_cli.source.checkpoint import refuse_lfs_pointer
from convert_cli.tasks.probes import Probe

KEY = "coreml-convert.reference"
_FIELDS = ("logits", "log_sum_exp", "spread", "ids")
_QUANTISED = "twin."
_KEPT, _SPREAD, _DECODED, _PIECE = 128, 62, 8, 64
_SAVE_AGAIN = "Save it again with `convert verify --save-reference`."


def serialise(
    reference: Reference, settings: Settings, inputs: Inputs, more: dict[str, torch.Tensor] | None = None
) -> bytes:
    """`more` are a task's own tensors, which it reads back itself."""
    sets = {"": reference} | ({_QUANTISED: reference.quantised} if reference.quantised else {})
    tensors = {prefix + name: tensor for prefix, results in sets.items() for name, tensor in _tensors(results).items()}
    best = [tensors[f"{prefix}ids"][:, :_DECODED].flatten().tolist() for prefix in sets]
    named = set(itertools.chain(*best, *(probe.ids for probe in reference.probes)))
    header = {
        "format": FORMAT,
        "form": tasks.of(settings).flags,
        "vocabulary": reference.vocabulary,
        "probes": [dataclasses.asdict(probe) for probe in reference.probes],
        "sets": {prefix: {"fingerprint": one.fingerprint, "peaks": one.peaks} for prefix, one in sets.items()},
        "tokens": {token: reference.decode(token) for token in sorted(named)},
        "inputs": inputs,
    }
    return safetensors.torch.save(tensors | (more or {}), {KEY: json.dumps(Header.model_validate(header).model_dump())})


def _tensors(reference: Reference) -> dict[str, torch.Tensor]:
    following = torch.tensor([token for probe in reference.probes for token in probe.next_ids()]).clamp(min=0)
    spread = torch.linspace(0, reference.vocabulary - 1, _SPREAD).long()
    pieces = []
    for start in range(0, len(following), _PIECE):
        full = reference.expected(start, start + _PIECE)
        rank, rows = full.logits.clone(), torch.arange(len(full.logits))
        rank[rows, rank.argmin(-1)] = rank[rows, following[start : start + _PIECE]] = rank[:, spread] = torch.inf
        ids = rank.topk(min(_KEPT, reference.vocabulary)).indices
        logits, order = full.logits.gather(-1, ids).sort(descending=True, stable=True)
        pieces.append((logits, full.log_sum_exp, full.spread, ids.gather(-1, order).int()))
    tensors = dict(zip(_FIELDS, map(torch.cat, zip(*pieces, strict=True)), strict=True))
    return tensors | {f"sketch.{path}": sketch for path, sketch in reference.sketches.items()}


def load(path: Path, settings: Settings) -> tuple[Reference, Inputs]:
    with opened(path, tasks.of(settings).flags) as (stored, tensors):
        header = Header.model_validate(stored)
        quantised = _results(header, tensors, _QUANTISED) if _QUANTISED in header.sets else None
        return dataclasses.replace(_results(header, tensors, ""), quantised=quantised), header.inputs


@contextmanager
def opened(path: Path, form: str) -> Iterator[tuple[dict[str, Any], dict[str, torch.Tensor]]]:
    """The header and the tensors of any gate's file. What cannot be read from them is reported as damage."""
    try:
        refuse_lfs_pointer(path)
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads((file.metadata() or {})[KEY])
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {stored['format']}, and this version reads up to format {FORMAT}.",
                    "Upgrade coreml-convert.",
                )
            if stored["form"] != form:
                raise InputError(f"{path} is for a package with {stored['form']}, not {form}.", _SAVE_AGAIN)
            yield stored, file.get_tensors()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a saved reference, or is damaged.", _SAVE_AGAIN) from error


def _results(header: Header, tensors: dict[str, torch.Tensor], prefix: str) -> Reference:
    logits, sums, spread, ids = (tensors[prefix + name] for name in _FIELDS)
    kept, own = Expected(logits, sums, spread, ids.long()), header.sets[prefix]

    def decode(token: int) -> str:
        return header.tokens.get(token, f"<token {token}>")

    return Reference(
        own.fingerprint,
        tuple(Probe(**dict(probe)) for probe in header.probes),
        header.vocabulary,
        lambda start, stop: kept[start:stop],
        decode,
        lambda prompt, reply: "".join(map(decode, reply)),
        {path: tensors[name] for path in own.peaks if (name := f"{prefix}sketch.{path}") in tensors},
        own.peaks,
        is_saved=True,
    )
