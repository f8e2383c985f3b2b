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
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convert_cli import backends
from convert_cli.disk import check_room
from convert_cli.package.metadata import Origin
from convert_cli.package.saved import Saved
from convert_cli.parity import reference
from convert_cli.parity.format_1_origins import possible_origins
from convert_cli.parity.reference import Reference
from convert_cli.progress import Progress
from convert_cli.source import bases, deferred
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
    forms = functools.cache(lambda steps, width: _Form(tensors, steps, width))
    # For each form of a parameter, the decoded parts by their first row.
    found: dict[_Form, dict[int, Tensor]] = defaultdict(dict)
    for number, (path, candidates) in enumerate(origins.items()):
        progress("Decoding the compressed weights", number, len(origins))
        value, parameter = values.get(candidates[0].value), tensors.get(candidates[0].parameter)
        if value is None or not isinstance(parameter, Deferred) or parameter.numel() % (value.shape[-1] or 1):
            continue
        decoded = _spooled(value.pieces(), value.shape, value.dtype, scratch / str(number))
        for origin in (origin for origin in candidates if not origin.gain or origin.gain in tensors):
            form = forms(dataclasses.replace(origin, value="", first_row=0, scale=1.0), decoded.shape[1])
            restored = decoded if origin.scale == 1 else decoded / origin.scale
            if _is_close(restored, form.matrix[origin.first_row :][: len(decoded)], errors.get(path, 0.0)):
                found[form][origin.first_row] = restored
                break
    for number, (form, parts) in enumerate(found.items()):
        form.replace_rows(parts, scratch / f"whole-{number}")


class _Form:
    """A parameter as the package holds it, before it is scaled, split and rounded."""

    def __init__(self, tensors: Mapping[str, Any], steps: Origin, width: int) -> None:
        self._parameter, self._transposed = tensors[steps.parameter], steps.transposed
        parameter = self._parameter.detach()
        matrix = (parameter.transpose(-1, -2) if steps.transposed else parameter).reshape(-1, width)
        self._mean, self._basis = deferred.mean_row(matrix) if steps.centred else None, None
        self.matrix = matrix if self._mean is None else matrix - self._mean
        if steps.rotated_columns or steps.rotated_rows:
            gain = deferred.whole(tensors[steps.gain].detach()) + steps.gain_offset if steps.gain else None
            whitening = bases.whitening(self.matrix) if steps.whitened else None
            self._basis = bases.Basis(gain, whitening, steps.rotated_columns, steps.rotated_rows)
            self.matrix = self._basis.of(self.matrix)

    def replace_rows(self, parts: dict[int, Tensor], file: Path) -> None:
        """Makes the parameter what would have given these parts."""
        rows, start = [], 0
        for begin, part in sorted(parts.items()):
            rows += [self.matrix[start:begin], part]
            start = begin + len(part)
        rows = [part for part in (*rows, self.matrix[start:]) if len(part)]
        joined: Any = torch.cat(rows) if len(rows) > 1 else rows[0]
        joined = self._basis.of(joined, back=True) if self._basis else joined
        if self._basis and self._basis.whitening is not None:
            # The head is read many times, and undoing its whitening takes a large product.
            check_room(file.parent, 4 * joined.numel())
            joined = _spooled(deferred.pieces(joined), joined.shape, torch.float32, file)
        joined = joined if self._mean is None else joined + self._mean
        joined = joined.view(self._parameter.mT.shape).mT if self._transposed else joined.view(self._parameter.shape)
        self._parameter.recipe = joined.recipe


def _spooled(pieces: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype, file: Path) -> Tensor:
    """The pieces as one matrix that is read from `file`."""
    with file.open("wb") as spool:
        for piece in pieces:
            spool.write(piece.to(dtype).contiguous().numpy().data)
    return Deferred(Stored(file, 0, dtype), (math.prod(shape[:-1]), shape[-1]), torch.float32)


def _is_close(decoded: Tensor, original: Tensor, recorded_error: float) -> bool:
    if decoded.shape != original.shape:
        return False
    error = size = 0.0
    for ours, theirs in zip(deferred.pieces(decoded), deferred.pieces(original), strict=True):
        error += float((ours - theirs).square().sum())
        size += float(theirs.square().sum())
    return error <= (recorded_error * 1.01 + 1e-3) ** 2 * size
