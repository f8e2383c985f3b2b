"""Builds and checks the packages of one model, which share one export and one run of the reference."""

import dataclasses
import errno
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convert_cli import backends, disk, repairs, tasks
from convert_cli.compress import inventory
from convert_cli.compress.options import CODE_BITS, NO_CALIBRATION, Compression
from convert_cli.errors import InputError
from convert_cli.jobs import opening, provenance
from convert_cli.jobs.checking import Checker
from convert_cli.jobs.planning import Planner
from convert_cli.package.saved import Saved
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Report
from convert_cli.presets import Request
from convert_cli.progress import Progress
from convert_cli.settings import Settings

if TYPE_CHECKING:
    from convert_cli.compress.pipeline import Compressed


@dataclass(frozen=True)
class Built:
    bundle: Saved
    compressed: "Compressed | None"
    companions: tuple["Built", ...] = ()

    @property
    def fit(self) -> tuple[str, ...]:
        return backends.of(self.bundle.metadata.settings).notes(self.bundle)

    @property
    def notes(self) -> tuple[str, ...]:
        metadata = self.bundle.metadata
        task = tasks.of(metadata.settings)
        name, notes = metadata.settings.variant + f" ({task.name})" * (not task.takes_text), []
        if metadata.repairs:
            notes.append(f"{name}: to fit 16 bits, {repairs.summary(metadata.repairs)} (see `convert inspect`).")
        if self.compressed:
            notes += [f"{name} averages {self.compressed.bits_per_weight:.2f} bits per weight.", *self.compressed.notes]
        return (*notes, *(note for companion in self.companions for note in companion.notes))


class Build:
    def __init__(
        self,
        request: Request,
        prompts: Sequence[Prompt] | None,
        trust_remote_code: bool,
        folder: Path,
        progress: Progress,
    ) -> None:
        """`prompts` is None where nothing will be verified. `folder` is on the disk that will hold the packages."""
        self._request, self._progress = request, progress
        backend = backends.of(request.settings)
        if prompts is not None:
            backend.choose_runtime(request.gate.runtime, request.settings)
        self.source = opening.open_source(request, trust_remote_code, progress)
        task = tasks.for_model(self.source, request.settings)
        self.settings, self.notes = task.settings, (*self.source.notes, *task.notes(request.settings))
        self._checker = None if prompts is None else Checker(self.source, task, prompts, request.gate, progress)
        disk.check_room(folder, _least_bytes(task.load(self.source), self.settings))
        self._planner = Planner(self.source, self.settings, request.calibration_text, progress)
        # The export comes first, because it is quick and may refuse the model.
        graphs = [self._planner.graph(self.settings, function) for function in task.interface.functions]
        for name, own in task.companions.items():
            self._planner.companions[name].graph(own)
        if pinned := request.tuning.get("tensor_formats"):
            inventory.check_patterns(graphs[0], Compression("int8", tensor_formats=pinned))

    def write(self, path: Path, settings: Settings, home: Path) -> Built:
        """`home` is the folder in which the package will end up."""
        companions = []
        for name, own in tasks.of(settings).companions.items():
            path.mkdir(exist_ok=True)
            companions.append(self._write(path / name, own, self._planner.companions[name], home))
        return dataclasses.replace(self._write(path, settings, self._planner, home), companions=tuple(companions))

    def _write(self, path: Path, settings: Settings, planner: Planner, home: Path) -> Built:
        source, backend, task = self.source, backends.of(settings), tasks.of(settings)
        plans = {function: planner.plan(settings, function) for function in task.interface.functions}
        lowered = backend.lower(plans, settings, self._progress)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                compressed = self._compress(settings, planner, Path(scratch))
                packed = compressed.tensors if compressed else {}
                metadata = dataclasses.replace(
                    provenance.describe(source, self._request, settings, home),
                    weight_errors={name: weight.error for name, weight in packed.items()},
                    repairs=planner.repairs(settings),
                    routers=planner.routers(settings),
                    stream_is_rotated=planner.stream_is_rotated(settings),
                )
                backend.write(path, lowered, packed, metadata, self._progress)
            if task.takes_text:
                backend.save_tokenizer(path, source)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(f"The package cannot be written: {error.strerror}.", "Make room on its disk.") from error
        self._progress("Linting")
        bundle = backend.open(path)
        backend.lint(bundle)
        return Built(bundle, compressed)

    def check(self, built: Built) -> Report:
        assert self._checker is not None
        return self._checker.check(built.bundle, built.compressed.budget_for if built.compressed else None)

    def _compress(self, settings: Settings, planner: Planner, scratch: Path) -> "Compressed | None":
        if not settings.weights:
            return None
        from convert_cli.compress.pipeline import compress

        # Calibration and the user's choices are about the model that reads text.
        is_tuned = tasks.of(settings).takes_text
        compression = self._request.compression(settings) if is_tuned else Compression(settings.weights, NO_CALIBRATION)
        plan, text = planner.plan(settings), self._request.calibration_text
        return compress(self.source, plan, compression, settings, scratch, self._progress, text)


def _least_bytes(model: Any, settings: Settings) -> int:
    bits = CODE_BITS[settings.weights] if settings.weights else 16 if settings.precision == "fp16" else 32
    return sum(parameter.numel() for parameter in model.get_decoder().parameters()) * bits // 8
