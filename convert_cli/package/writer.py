"""Writes a package's folder. The same program and weights give the same bytes."""

import dataclasses
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from coremltools.proto import MIL_pb2, Model_pb2

from convert_cli.errors import ConversionError, InputError
from convert_cli.export.pipeline import Plan
from convert_cli.lower.template import Template
from convert_cli.package import description
from convert_cli.package.blob_writer import BlobWriter
from convert_cli.package.layout import AUTHOR, MANIFEST, MODEL, WEIGHTS
from convert_cli.package.metadata import Metadata
from convert_cli.package.stitch import Weight, stitch
from convert_cli.progress import Progress
from convert_cli.source import deferred

_STORED = {
    MIL_pb2.FLOAT16: ("fp16", torch.float16),
    MIL_pb2.FLOAT32: ("fp32", torch.float32),
    MIL_pb2.INT32: ("int32", torch.int32),
}
# Room for the program and the tokenizer.
_SPARE_BYTES = 64 << 20


def write(path: Path, plan: Plan, templates: list[Template], metadata: Metadata, progress: Progress) -> None:
    spec = Model_pb2.Model(specificationVersion=metadata.settings.specification)
    spec.mlProgram.version = 1
    stitched = stitch(spec.mlProgram.functions["main"], plan, templates, metadata.settings)
    metadata = dataclasses.replace(metadata, layers=tuple(stitched.layers), stream_scale=plan.stream_scale)
    description.describe(spec, metadata)
    (path / WEIGHTS).parent.mkdir(parents=True)
    _write_weights(path / WEIGHTS, stitched.weights, progress)
    write_program(path, spec)


def write_program(path: Path, spec: Any) -> None:
    """coremltools' `ModelPackage` would copy the weights, and make up new identifiers each time."""
    (path / MODEL).write_bytes(spec.SerializeToString(deterministic=True))
    items = {MODEL: "CoreML Model Specification", WEIGHTS.parent: "CoreML Model Weights"}
    entries = {
        str(uuid.uuid5(uuid.NAMESPACE_URL, item.name)).upper(): {
            "author": AUTHOR,
            "description": about,
            "name": item.name,
            "path": f"{AUTHOR}/{item.name}",
        }
        for item, about in items.items()
    }
    manifest = {"fileFormatVersion": "1.0.0", "itemInfoEntries": entries, "rootModelIdentifier": next(iter(entries))}
    (path / MANIFEST).write_text(json.dumps(manifest, indent=4) + "\n")


def point_at_blob(value: Any, kind: Any, offset: int) -> None:
    value.type.CopyFrom(kind)
    value.blobFileValue.fileName = f"@model_path/{WEIGHTS.parent.name}/{WEIGHTS.name}"
    value.blobFileValue.offset = offset


def check_room(folder: Path, size: int) -> None:
    needed, free = size + _SPARE_BYTES, shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"The package needs {needed / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free.",
            "Make room, or give -o a path on another disk.",
        )


def _stored(weight: Weight) -> tuple[str, torch.dtype]:
    return _STORED[weight.op.outputs[0].type.tensorType.dataType]


def _write_weights(path: Path, weights: list[Weight], progress: Progress) -> None:
    total, done = sum(weight.tensor.numel() * _stored(weight)[1].itemsize for weight in weights), 0
    check_room(path.parent, total)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress("Writing weights", done, total)

    with BlobWriter(path) as blobs:
        for weight in weights:
            offset = blobs.write(_stored(weight)[0], _pieces(weight, advance))
            point_at_blob(weight.op.attributes["val"], weight.op.outputs[0].type, offset)


def _pieces(weight: Weight, advance: Callable[[int], None]) -> Iterator[np.ndarray]:
    for piece in deferred.pieces(weight.tensor, _stored(weight)[1]):
        if weight.path and not all(extreme.isfinite() for extreme in piece.aminmax()):
            _refuse(weight)
        yield piece.numpy()
        advance(piece.nbytes)


def _refuse(weight: Weight) -> None:
    peak = torch.stack([piece.abs().max() for piece in deferred.pieces(weight.tensor)]).max()
    if not peak.isfinite():
        raise InputError(f"The weight {weight.path} holds {peak.item()}.", "The checkpoint is damaged.")
    raise ConversionError(
        f"The weight {weight.path} reaches {peak.item():g}, and fp16 ends at 65504.", "Use --precision fp32."
    )
