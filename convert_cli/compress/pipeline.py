"""Compresses a model's weights: estimates what each would lose, chooses layouts within the budget, and encodes."""

import hashlib
import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from convert_cli import disk
from convert_cli.compress import budget, cache, inventory, text, usage
from convert_cli.compress.calibration import Calibrated
from convert_cli.compress.compressed_tensor import CompressedTensor
from convert_cli.compress.derivation import derivation
from convert_cli.compress.encoding import Encoder
from convert_cli.compress.inventory import Entry
from convert_cli.compress.options import UNCOMPRESSED, Compression, check_target, most_loss
from convert_cli.compress.storage import BLOCKS, GROUPS, Layout
from convert_cli.errors import InputError
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import model_path
from convert_cli.export.tables import unsplit
from convert_cli.progress import Progress
from convert_cli.settings import GENERATION, Settings
from convert_cli.source.model import Source

# A default budget is raised until the estimated loss is at most this share of the gate's limit.
_SHARE_OF_LIMIT = 0.6
# Without calibration, the KL for each unit of mean squared relative error. It is set by granite-4.0-350m, the most
# sensitive model that was measured. A palette has no scales, so unless the matrix is rotated it loses far more.
_BLIND_RATE, _UNROTATED_PALETTES = 80.0, 2.5


@dataclass(frozen=True)
class Compressed:
    # The tensors, by path. Their data lies in the scratch folder, which must outlive them.
    tensors: Mapping[str, CompressedTensor]
    # The bits of all that is stored, with scales, palettes and uncompressed tensors, for each weight of the model.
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
    plan: Plan,
    compression: Compression,
    settings: Settings,
    scratch: Path,
    progress: Progress,
    user_text: str | None = None,
) -> Compressed:
    """`user_text` is what the file that `compression` names holds."""
    check_target(compression, settings.ios)
    scratch.mkdir(parents=True, exist_ok=True)
    return _Job(plan, compression, settings, progress).run(source, user_text, Path(tempfile.mkdtemp(dir=scratch)))


class _Job:
    def __init__(self, plan: Plan, compression: Compression, settings: Settings, progress: Progress) -> None:
        self._compression, self._settings, self._progress = compression, settings, progress
        self._dtype = torch.float32 if settings.precision == "fp32" else torch.float16
        nodes = dict.fromkeys(node for section in plan.sections for node in section.weights)
        self._head = {model_path(node.target) for node in nodes if inventory.is_head(node)}
        weights = inventory.by_path(node for node in nodes if not inventory.is_added(node))
        self._entries = inventory.entries(weights, compression)
        self._ambiguous = [
            path for path, forms in weights.items() if len(forms) > 1 and any(map(inventory.is_matrix, forms))
        ]
        self._on_grid = [entry.path for entry in self._entries if inventory.lies_on_grid(entry.tensor)]
        self._layouts = {entry.path: list(self._layouts_of(entry)) for entry in self._entries}
        self._count = sum(tensor.numel() for forms in weights.values() for tensor in forms)
        self._total, self._done = sum(entry.tensor.numel() for entry in self._entries), 0
        self._other_bytes = (sum(node.meta["val"].numel() for node in nodes) - self._total) * self._dtype.itemsize
        roots = [math.sqrt(entry.tensor.numel()) for entry in self._entries if entry.path not in self._head]
        self._usual_root = statistics.fmean(roots or [1])
        self._calibrated: Calibrated | None = None

    def run(self, source: Source, user_text: str | None, folder: Path) -> Compressed:
        compression, needed = self._compression, self._needed_bytes()
        disk.check_room(folder, needed)
        self._results = cache.KeptResults(folder, needed)
        if compression.is_calibrated:
            self._calibrated = Calibrated(source, user_text, self._settings, self._results, self._progress)
        estimates = {entry.path: self._estimates(entry) for entry in self._entries if self._layouts[entry.path]}
        unmeasured = [path for path, (_, losses) in estimates.items() if losses is None]
        menu = self._menu(estimates)
        bits = self._budget(menu)
        chosen, tensors, self._done = menu.choose(bits), {}, 0
        for entry in self._entries:
            for layout, choice in zip(self._layouts[entry.path], menu.choices[entry.path], strict=False):
                if choice is chosen[entry.path]:
                    tensors[entry.path] = self._encode(entry, layout, is_kept=entry.path not in unmeasured)
        if self._calibrated:
            self._calibrated.clear()
        notes = tuple(self._notes(chosen, menu.bits(chosen), bits, unmeasured))
        return Compressed(tensors, menu.bits(chosen), notes, menu, budget.total_loss(chosen))

    def _layouts_of(self, entry: Entry) -> Iterator[Layout]:
        """From the smallest to the largest. A pinned tensor, or one on a grid, has the usual block or group."""
        layout = partial(Layout, shape=tuple(entry.tensor.shape), ios=self._settings.ios, dtype=self._dtype)
        has_choice = len(entry.formats) > 1 and entry.path not in self._on_grid and self._settings.ios >= 18
        rows, width = entry.tensor.shape[-2:]
        for name in entry.formats:
            if name == "int4" and has_choice and width % 32 == 0:
                yield from (layout(name, wanted_block=size) for size in BLOCKS if width % size == 0)
            elif name == "lut4" and has_choice and rows % 32 == 0:
                yield from (layout(name, wanted_group=size) for size in GROUPS)
            elif name != UNCOMPRESSED:
                yield layout(name)

    def _sizes(self, entry: Entry) -> list[int]:
        plain = [entry.tensor.numel() * self._dtype.itemsize] * (UNCOMPRESSED in entry.formats)
        return [layout.bytes for layout in self._layouts[entry.path]] + plain

    def _needed_bytes(self) -> int:
        """The room for the results. A budget that cannot be met is refused here, before any work."""
        least = self._other_bytes + sum(self._sizes(entry)[0] for entry in self._entries)
        asked, bits = self._compression.bits, 8 * least / max(1, self._count)
        if asked is not None and asked < bits:
            needed = f"{math.ceil(bits * 100) / 100:g}"
            raise InputError(
                f"--bits {asked:g} is too few: in these formats the model takes {needed} bits per weight.",
                f"Give --bits {needed} or more.",
            )
        usages = sum(usage.stored_bytes(entry.tensor.shape, text.TOKENS) for entry in self._entries)
        return (
            int(max(bits, self._compression.budget or 0) * self._count / 8) + usages * self._compression.is_calibrated
        )

    def _budget(self, menu: budget.Menu) -> float | None:
        """A default budget grows if the model would fail the gate with it. The limits are those on a text's KL."""
        compression = self._compression
        if compression.bits or compression.tensor_formats or self._settings.purpose != GENERATION:
            return compression.budget
        most = _SHARE_OF_LIMIT * most_loss(compression.weights, compression.is_calibrated)
        if budget.total_loss(menu.choose(compression.budget)) <= most:
            return compression.budget
        return menu.bits_for(most) or compression.budget

    def _encoder(self, entry: Entry) -> Encoder:
        usage = partial(self._calibrated.usage, entry.path, entry.tensor) if self._calibrated else lambda number: None
        return Encoder(entry.path, entry.tensor, usage)

    def _key(self, entry: Entry, *more: object) -> str:
        """Calibration's key covers the parameter, and a few rows tell what the plan has made of it."""
        rows = self._encoder(entry).sample(self._layouts[entry.path][0]).numpy().tobytes()
        return cache.key(self._calibrated and self._calibrated.key, entry.path, hashlib.sha256(rows).digest(), *more)

    def _estimates(self, entry: Entry) -> Any:
        layouts = self._layouts[entry.path]
        estimate = partial(self._encoder(entry).estimates, layouts)
        found = self._results.computed(self._key(entry, layouts), estimate) if self._calibrated else estimate()
        self._advance("Estimating each matrix's loss", entry.tensor.numel())
        return found

    def _encode(self, entry: Entry, layout: Layout, is_kept: bool) -> CompressedTensor:
        """A tensor that calibration does not reach is quick to encode, and its key may not cover all of it."""
        results, key, advance = self._results, self._key(entry, layout), partial(self._advance, "Compressing weights")
        keys = {operand: cache.key(key, operand) for operand in layout.operands}
        files = {operand: results.path(own) for operand, own in keys.items()}
        if is_kept and all(map(results.has, (key, *keys.values()))):
            advance(entry.tensor.numel())
            return CompressedTensor(layout, results.load(key), files)
        error = self._encoder(entry).encode(layout, files, advance)
        if is_kept:
            for own in keys.values():
                results.keep(own)
            results.save(key, error)
        return CompressedTensor(layout, error, files)

    def _advance(self, stage: str, weights: int) -> None:
        self._done += weights
        self._progress(stage, self._done, self._total)

    def _menu(self, estimates: Mapping[str, tuple[list[float], list[float] | None]]) -> budget.Menu:
        # A tensor that calibration did not reach is taken to be as sensitive to relative error as the typical one.
        rates = [losses[0] / errors[0] for errors, losses in estimates.values() if losses and errors[0]]
        rate, choices = statistics.median(rates) if rates else _BLIND_RATE / max(1, len(estimates)), {}
        for entry in self._entries:
            errors, losses = estimates.get(entry.path, ([], []))
            losses = [self._weight(entry) * rate * error for error in errors] if losses is None else losses
            names = [layout.format for layout in self._layouts[entry.path]]
            options = zip([*names, UNCOMPRESSED], self._sizes(entry), [*losses, 0.0], strict=False)
            choices[entry.path] = [budget.Choice(*option) for option in options]
        return budget.Menu(choices, self._other_bytes, self._count)

    def _weight(self, entry: Entry) -> float:
        """How much a relative error in a tensor counts where nothing was measured."""
        is_rotated = derivation(entry.tensor).basis is not None
        weight = 1.0 if is_rotated or not entry.formats[0].startswith("lut") else _UNROTATED_PALETTES
        if entry.path in self._head:
            # No later layer damps an error in the head. It counts as much as all the others, or a quarter if rotated.
            return weight * len(self._entries) / len(self._head) / (4 if is_rotated else 1)
        # A larger matrix matters more, but less than in proportion.
        return weight * math.sqrt(entry.tensor.numel()) / self._usual_root

    def _notes(
        self, chosen: dict[str, budget.Choice], bits: float, allowed: float | None, unmeasured: list[str]
    ) -> Iterator[str]:
        compression = self._compression
        counts = Counter(choice.format for choice in chosen.values())
        if set(counts) - {compression.weights}:
            yield f"Matrices by format: {', '.join(f'{count} {name}' for name, count in counts.most_common())}."
        if allowed != compression.budget:
            yield f"The default budget was raised to {allowed:g} bits, since this model loses too much with less."
        elif allowed and bits > allowed:
            yield f"In these formats the model cannot meet the default budget of {allowed:g} bits."
        if compression.is_calibrated and unmeasured:
            yield f"Calibration does not reach {_some(unmeasured)}: rounded without it."
        if self._results.is_cache_used:
            yield f"Calibration's results are kept for later conversions. To clear them, delete {self._results.place}."
        if self._ambiguous:
            yield f"The model uses {_some(self._ambiguous)} in several forms: left uncompressed."
        if compression.weights.startswith("lut") and self._settings.ios < 18:
            yield "Before iOS 18 a matrix has one palette. --target ios18 has one per group of rows, and loses less."
        if self._on_grid and compression.weights == "int4":
            yield f"Already on a 4-bit grid, and kept on it: {_some(self._on_grid)}."
        elif self._on_grid:
            yield f"Already on a 4-bit grid, which --weights int4 would keep: {_some(self._on_grid)}."


def _some(paths: list[str]) -> str:
    first, *others = dict.fromkeys(map(unsplit, paths))
    return first + (f" and {len(others)} more" if others else "")
