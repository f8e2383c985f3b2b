"""Calibrates a model, or takes up the results of an earlier run. They serve every format and form of package."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Graph

from convert_cli import tasks
from convert_cli.compress import cache, inventory, sensitivity, text
from convert_cli.compress.derivation import derivation
from convert_cli.compress.usage import Usage
from convert_cli.errors import ConversionError, Error
from convert_cli.export import pipeline as exporting
from convert_cli.export import sections
from convert_cli.export.tables import unsplit
from convert_cli.progress import Progress
from convert_cli.settings import GENERATION, Settings
from convert_cli.source import deferred
from convert_cli.source.model import Source


class Calibrated:
    def __init__(
        self, source: Source, given: str | None, settings: Settings, results: cache.KeptResults, progress: Progress
    ) -> None:
        """`given` is the user's text."""
        self._results, self._progress = results, progress
        with _explained():
            own = tasks.of(settings).calibration(source, given)
            ids = own.ids if own else None if given is None else text.from_user(source, given)
            length = text.length(source) if ids is None else ids.shape[1]
            progress("Preparing to calibrate")
            self._graph = export(source, Settings(length=length, purpose=settings.purpose if own else GENERATION))
            self._sections = sections.cut(self._graph)
            weights = inventory.by_path(node for section in self._sections for node in section.weights)
            self._matrices = inventory.matrices(weights)
            # The fingerprints cover every op and constant, and so whatever the config and transformers decide.
            model = [section.fingerprint for section in self._sections], _digests(weights)
            if ids is None:
                writer = text.Writer.of(source)
                ids = results.computed(cache.key(model, writer), lambda: writer.write(self._graph, progress))
        self.ids, self._projection = ids, own.projection if own else None
        # It stands for all that the usages depend on.
        self.key = cache.key(model, ids.tolist(), own and settings.purpose)

    def usage(self, path: str, tensor: Tensor, number: int) -> Usage | None:
        """That of a package's weight, or of one of the experts in it. It may be a changed part of a parameter."""
        whole = self._matrices.get(unsplit(path))
        if whole is None or (whole.dim(), whole.shape[-1]) != (tensor.dim(), tensor.shape[-1]):
            return None
        ours, theirs = derivation(tensor), derivation(whole)
        first, key = ours.first_row - theirs.first_row, self._keys.get((unsplit(path), number))
        if not key or ours.transposed != theirs.transposed or not 0 <= first <= whole.shape[-2] - tensor.shape[-2]:
            return None
        rows = slice(first, first + tensor.shape[-2])
        return Usage.read(self._results.load(key)).changed(ours.basis, ours.scale / theirs.scale, rows)

    def clear(self) -> None:
        """Frees the scratch folder of the usages."""
        for key in vars(self).pop("_keys", {}).values():
            self._results.path(key).unlink()

    @cached_property
    def _keys(self) -> dict[sensitivity.Name, str]:
        """The usages are measured, or fetched, only once one is needed."""
        with _explained():
            run = sensitivity.Backpropagation(self._graph, self._sections, self.ids, self._projection)
            return run.measure(self._matrices, self._results, self.key, self._progress)


def export(source: Source, settings: Settings) -> Graph:
    """The model as it is, without the repairs, rotations and splits that depend on the package."""
    task = tasks.of(settings)
    function = task.interface.default_function
    step = task.step(task.load(source, **exporting.IMPLEMENTATIONS), function)
    return exporting.export(step, task.interface.functions[function])


def _digests(weights: dict[str, list[Tensor]]) -> dict[str, str]:
    """Every weight is read whole, because a fine-tuned model may differ from its base in a single row."""
    totals = {path: hashlib.sha256() for path in weights}
    for path, forms in weights.items():
        for piece in (piece for tensor in forms for piece in deferred.pieces(tensor, torch.float32)):
            totals[path].update(piece.contiguous().numpy().data)
    return {path: total.hexdigest() for path, total in totals.items()}


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (Error, OSError):
        raise
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")
        raise ConversionError(
            f"This model cannot be calibrated. {type(error).__name__}: {reason}",
            "--calibration none compresses without running it.",
        ) from error
