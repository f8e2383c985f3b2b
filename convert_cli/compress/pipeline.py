"""Compresses a model's weights: calibrates, tries each tensor's formats, and chooses among them within the budget."""

import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from convert_cli import disk, tasks
from convert_cli.compress import budget, grids, inventory, replay, sensitivity, text
from convert_cli.compress.compressed_tensor import CompressedTensor
from convert_cli.compress.encoding import Encoder, Trial
from convert_cli.compress.inventory import Entry
from convert_cli.compress.options import UNCOMPRESSED, Compression, calibration_text, check_target
from convert_cli.compress.storage import Layout
from convert_cli.compress.usage import Usage
from convert_cli.errors import ConversionError, Error, InputError
from convert_cli.export.interpreter import matrix_of
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import model_path
from convert_cli.progress import Progress
from convert_cli.settings import GENERATION, Settings
from convert_cli.source import deferred
from convert_cli.source.model import Source


@dataclass(frozen=True)
class Compressed:
    # The tensors, by path. Their data lies in the scratch folder, which must outlive them.
    tensors: Mapping[str, CompressedTensor]
    # The average over all the model's weights, counting scales, palettes and the uncompressed tensors.
    bits_per_weight: float
    notes: tuple[str, ...]
    _menu: budget.Menu
    _loss: float

    def budget_for(self, measured_kl: float, limit: float) -> float | None:
        """The budget that would bring the KL down to `limit`, if it is in proportion to the tensors' losses."""
        if not (0 < measured_kl < math.inf and self._loss > 0):
            return None
        return self._menu.bits_for(self._loss * limit / measured_kl)


@torch.no_grad()
def compress(
    source: Source,
    plan_for: Callable[[Settings], Plan],
    compression: Compression,
    settings: Settings,
    scratch: Path,
    progress: Progress,
) -> Compressed:
    """Compresses the weights of `plan_for(settings)`. Calibration asks for a fixed-length plan as well."""
    check_target(compression, settings.ios)
    scratch.mkdir(parents=True, exist_ok=True)
    job = _Job(plan_for(settings), compression, settings, Path(tempfile.mkdtemp(dir=scratch)), progress)
    if compression.is_calibrated:
        with _explained():
            own = tasks.of(settings).calibration(source, calibration_text(compression))
            ids = own.ids if own else text.tokens(source, compression, progress)
            purpose = settings.purpose if own else GENERATION
            plan = plan_for(Settings(precision=settings.precision, length=ids.shape[1], purpose=purpose))
            # A weight can have another shape in the fixed-length plan, as a table of positions does. Such a weight is
            # not calibrated.
            shapes = {path: [form.shape for form in forms] for path, forms in inventory.weights_of(plan).items()}
            paths = {path for path, entry in job.entries.items() if shapes.get(path) == [entry.tensor.shape]}
            for path, usage in sensitivity.usages(plan, ids, paths, scratch, progress, own):
                job.try_formats(path, usage)
    return job.finish()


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


class _Job:
    def __init__(
        self,
        plan: Plan,
        compression: Compression,
        settings: Settings,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._compression, self._ios, self._folder, self._progress = compression, settings.ios, folder, progress
        self._dtype = torch.float32 if settings.precision == "fp32" else torch.float16
        weights, last = inventory.weights_of(plan), replay.stages(plan)[-1]
        self._head = {model_path(weight.target) for weight in map(matrix_of, last.nodes) if weight}
        self.entries = {entry.path: entry for entry in inventory.entries(weights, compression)}
        self._ambiguous = [
            path for path, forms in weights.items() if path not in self.entries and any(map(inventory.is_matrix, forms))
        ]
        self._count = sum(tensor.numel() for forms in weights.values() for tensor in forms)
        others = self._count - sum(entry.tensor.numel() for entry in self.entries.values())
        self._other_bytes = others * self._dtype.itemsize
        self._trials: dict[str, dict[str, Trial]] = {}
        self._stage, self._done = "Compressing weights", 0
        self._total = sum(entry.tensor.numel() * len(_tried(entry)) for entry in self.entries.values())
        self._check_budget()

    def _bytes(self, entry: Entry, name: str) -> int:
        return entry.tensor.numel() * self._dtype.itemsize if name == UNCOMPRESSED else self._layout(entry, name).bytes

    def _layout(self, entry: Entry, name: str) -> Layout:
        return Layout(name, tuple(entry.tensor.shape), self._ios, self._dtype)

    def _check_budget(self) -> None:
        least = self._other_bytes + sum(self._bytes(entry, entry.formats[0]) for entry in self.entries.values())
        asked, bits = self._compression.bits, 8 * least / max(1, self._count)
        if asked is not None and asked < bits:
            needed = f"{math.ceil(bits * 100) / 100:g}"
            raise InputError(
                f"--bits {asked:g} is too few: in these formats the model takes {needed} bits per weight.",
                f"Give --bits {needed} or more.",
            )
        spooled = sum(self._bytes(entry, name) for entry in self.entries.values() for name in _spooled(entry))
        disk.check_room(self._folder, spooled)

    def _advance(self, weights: int) -> None:
        self._done += weights
        self._progress(self._stage, self._done, self._total)

    def _encode(self, encoder: Encoder, entry: Entry, name: str, keeps: bool) -> Trial:
        stem = self._folder / f"{list(self.entries).index(entry.path)}-{name}" if keeps else None
        # Next to narrower formats, int8 loses so little that calibrating it is not worth the time.
        is_calibrated = name != "int8" or self._compression.weights == "int8"
        return encoder.encode(self._layout(entry, name), stem, is_calibrated)

    def try_formats(self, path: str, usage: Usage | None) -> None:
        entry = self.entries[path]
        encoder = Encoder(path, entry.tensor, usage, self._advance)
        self._trials[path] = {
            name: self._encode(encoder, entry, name, name in _spooled(entry)) for name in _tried(entry)
        }

    def finish(self) -> Compressed:
        unmeasured = [path for path in self.entries if path not in self._trials]
        for path in unmeasured:
            self.try_formats(path, None)
        menu = self._menu()
        chosen = menu.choose(self._compression.budget)
        formats = {path: choice.format for path, choice in chosen.items() if choice.format != UNCOMPRESSED}
        for path, trials in self._trials.items():
            for name, trial in trials.items():
                if trial.packed and name != formats.get(path):
                    for file in trial.packed.files.values():
                        file.unlink()
        missing = [self.entries[path] for path, name in formats.items() if not self._trials[path][name].packed]
        self._stage, self._done = "Storing the sensitive weights", 0
        self._total = sum(entry.tensor.numel() for entry in missing)
        for entry in missing:
            encoder, name = Encoder(entry.path, entry.tensor, None, self._advance), formats[entry.path]
            self._trials[entry.path][name] = self._encode(encoder, entry, name, keeps=True)
        tensors = {path: packed for path, name in formats.items() if (packed := self._trials[path][name].packed)}
        notes = tuple(self._notes(chosen, menu.bits(chosen), unmeasured))
        return Compressed(tensors, menu.bits(chosen), notes, menu, budget.total_loss(chosen))

    def _menu(self) -> budget.Menu:
        # A tensor that calibration did not reach is taken to be as sensitive to relative error as the typical one.
        firsts = [next(iter(trials.values())) for trials in self._trials.values() if trials]
        rates = [trial.loss / trial.error**2 for trial in firsts if trial.loss and trial.error]
        rate = statistics.median(rates) if rates else 1.0

        def choice(entry: Entry, name: str) -> budget.Choice:
            trial = self._trials[entry.path].get(name, Trial(0.0, 0.0, None))
            # No later layer damps an error in the head, so it counts as much as all the other matrices.
            share = len(self.entries) / len(self._head) if entry.path in self._head else 1
            loss = share * rate * trial.error**2 if trial.loss is None else trial.loss
            return budget.Choice(name, self._bytes(entry, name), loss)

        choices = {path: [choice(entry, name) for name in entry.formats] for path, entry in self.entries.items()}
        return budget.Menu(choices, self._other_bytes, self._count)

    def _notes(self, chosen: dict[str, budget.Choice], bits: float, unmeasured: list[str]) -> Iterator[str]:
        compression = self._compression
        counts = Counter(choice.format for choice in chosen.values())
        if set(counts) - {compression.weights}:
            yield f"Matrices by format: {', '.join(f'{count} {name}' for name, count in counts.most_common())}."
        if compression.budget and bits > compression.budget:
            yield f"In these formats the model cannot meet the default budget of {compression.budget:g} bits."
        if compression.is_calibrated and unmeasured:
            yield f"Calibration does not reach {_some(unmeasured)}: rounded without it."
        if self._ambiguous:
            yield f"The model uses {_some(self._ambiguous)} in several forms: left uncompressed."
        if compression.weights.startswith("lut") and self._ios < 18:
            yield "Before iOS 18 a matrix has one palette. --target ios18 has one for each 16 rows, and loses less."
        on_grid = [path for path, entry in self.entries.items() if self._lies_on_grid(entry)]
        if on_grid and compression.weights == "int4":
            yield f"Already on a 4-bit grid, and kept on it: {_some(on_grid)}."
        elif on_grid:
            yield f"Already on a 4-bit grid, which --weights int4 would keep: {_some(on_grid)}."

    def _lies_on_grid(self, entry: Entry) -> bool:
        count = deferred.row_count(entry.tensor)
        sample = deferred.rows(entry.tensor, torch.arange(0, count, max(1, count // 4))).float()
        return grids.lies_on_grid(sample, self._layout(entry, "int4").block)


def _tried(entry: Entry) -> list[str]:
    return [name for name in entry.formats if name != UNCOMPRESSED]


def _spooled(entry: Entry) -> list[str]:
    """The formats that are written as they are tried. An upgrade to int8 is quick, so it is written only if chosen."""
    return [name for name in _tried(entry) if name != "int8" or name == entry.formats[0]]


def _some(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
