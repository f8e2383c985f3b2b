"""The reference for a compressed package: the same PyTorch model, with the package's own rounded matrices.

Compression moves the logits far enough to hide a fault in the conversion. This reference has the same rounding, so the
limits for an uncompressed package apply. A matrix is taken only if it is as close to the checkpoint's as the metadata
says. A damaged one is left out, and so shows as a difference.
"""

import dataclasses
import functools
import hashlib
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convert_cli import backends
from convert_cli.disk import check_room
from convert_cli.package.saved import Decoded, Saved
from convert_cli.parity import reference
from convert_cli.parity.format_1_origins import possible_origins
from convert_cli.parity.reference import Reference
from convert_cli.progress import Progress
from convert_cli.source import deferred
from convert_cli.source.deferred import Deferred, Stored
from convert_cli.source.model import Source


def added(plain: Reference, source: Source, bundle: Saved, progress: Progress, room: Path | None = None) -> Reference:
    """`plain`, with the quantised reference if the package is compressed. `room` is where its matrices are written."""
    if not bundle.metadata.weight_errors:
        return plain
    # The logits are computed later from the files in this folder, so it must live as long as the reference.
    scratch = tempfile.TemporaryDirectory(prefix="coreml-convert-", dir=room)
    model = source.load()
    substitute(model, bundle, Path(scratch.name), progress)
    quantised = reference.run(source, plain.probes, progress, model)
    return dataclasses.replace(
        plain, quantised=dataclasses.replace(quantised, fingerprint=digest(bundle), holds=scratch)
    )


def digest(bundle: Saved) -> str:
    """A hash of the weight files, which tells one compression of a model from another."""
    total = hashlib.sha256()
    for path in backends.of(bundle.metadata.settings).weight_files(bundle):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]


def substitute(model: Any, bundle: Saved, scratch: Path, progress: Progress) -> None:
    errors, values = bundle.metadata.weight_errors, backends.of(bundle.metadata.settings).decoded(bundle)
    origins = {path: [origin] for path, origin in bundle.metadata.weight_origins.items()}
    origins = origins or possible_origins(bundle.metadata, values)
    check_room(scratch, sum(math.prod(value.shape) * value.dtype.itemsize for value in values.values()))
    tensors = dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))
    mean_row = functools.cache(
        lambda name, transposed, width: deferred.mean_row(_matrix(tensors[name], transposed, width))
    )
    # For each parameter and its layout, the decoded parts by their first row.
    found: dict[tuple[str, bool, int], dict[int, Tensor]] = {}
    for number, (path, candidates) in enumerate(origins.items()):
        progress("Decoding the compressed weights", number, len(origins))
        value, parameter = values.get(candidates[0].value), tensors.get(candidates[0].parameter)
        if value is None or not isinstance(parameter, Deferred) or parameter.numel() % (value.shape[-1] or 1):
            continue
        decoded = _decode(value, scratch / str(number))
        for origin in candidates:
            layout = origin.parameter, origin.transposed, decoded.shape[1]
            rows = _matrix(parameter, *layout[1:])[origin.first_row : origin.first_row + len(decoded)]
            restored = decoded if origin.scale == 1 else decoded / origin.scale
            if _is_close(restored, rows - mean_row(*layout) if origin.centred else rows, errors.get(path, 0.0)):
                restored = restored + mean_row(*layout) if origin.centred else restored
                found.setdefault(layout, {})[origin.first_row] = restored
                break
    for (name, transposed, width), parts in found.items():
        _replace_rows(tensors[name], transposed, width, parts)


def _decode(weight: Decoded, file: Path) -> Tensor:
    """The weight as a matrix that is read from `file`."""
    with file.open("wb") as spool:
        for piece in weight.pieces():
            spool.write(piece.to(weight.dtype).contiguous().numpy().data)
    return Deferred(Stored(file, 0, weight.dtype), (math.prod(weight.shape[:-1]), weight.shape[-1]), torch.float32)


def _matrix(parameter: Tensor, transposed: bool, width: int) -> Tensor:
    """The parameter's values in the order in which the package holds them."""
    return (parameter.detach().transpose(-1, -2) if transposed else parameter.detach()).reshape(-1, width)


def _is_close(decoded: Tensor, original: Tensor, recorded_error: float) -> bool:
    if decoded.shape != original.shape:
        return False
    error = size = 0.0
    for ours, theirs in zip(deferred.pieces(decoded), deferred.pieces(original), strict=True):
        error += float((ours - theirs).square().sum())
        size += float(theirs.square().sum())
    return error <= (recorded_error * 1.01 + 1e-3) ** 2 * size


def _replace_rows(parameter: Any, transposed: bool, width: int, parts: dict[int, Tensor]) -> None:
    matrix, rows, start = _matrix(parameter, transposed, width), [], 0
    for begin, part in sorted(parts.items()):
        rows += [matrix[start:begin], part]
        start = begin + len(part)
    rows = [part for part in (*rows, matrix[start:]) if len(part)]
    joined: Any = (torch.cat(rows) if len(rows) > 1 else rows[0]).view(
        parameter.mT.shape if transposed else parameter.shape
    )
    parameter.recipe = (joined.mT if transposed else joined).recipe
