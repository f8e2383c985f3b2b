"""Builds and checks the packages of one model, which share one export and one run of the reference."""

import dataclasses
import errno
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convert_cli import disk, repairs, tasks
from convert_cli.assemble import weight_file, writer
from convert_cli.assemble.compressed_weights import CompressedWeight
from convert_cli.assemble.partition import partition
from convert_cli.assemble.stitch import Lowered
from convert_cli.compress import inventory
from convert_cli.compress.options import CODE_BITS, Compression
from convert_cli.device import fit
from convert_cli.errors import ConversionError, InputError
from convert_cli.jobs import opening, provenance
from convert_cli.jobs.checking import Checker
from convert_cli.jobs.planning import Planner
from convert_cli.lint.pipeline import lint
from convert_cli.lint.rules import static_findings
from convert_cli.lower import pipeline as lowering
from convert_cli.package import filenames
from convert_cli.package.bundle import Bundle
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Report
from convert_cli.presets import Request
from convert_cli.progress import Progress
from convert_cli.runtime import selection
from convert_cli.settings import Settings

if TYPE_CHECKING:
    from convert_cli.compress.pipeline import Compressed


@dataclass(frozen=True)
class Built:
    bundle: Bundle
    compressed: "Compressed | None"

    @property
    def fit(self) -> tuple[str, ...]:
        return fit.notes(self.bundle)

    @property
    def notes(self) -> tuple[str, ...]:
        metadata = self.bundle.metadata
        name, notes = metadata.settings.variant, []
        if metadata.repairs:
            notes.append(f"{name}: to fit 16 bits, {repairs.summary(metadata.repairs)} (see `convert inspect`).")
        if self.compressed:
            notes += [f"{name} averages {self.compressed.bits_per_weight:.2f} bits per weight.", *self.compressed.notes]
        return tuple(notes)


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
        if prompts is not None:
            selection.choose_runtime(request.gate.runtime, request.settings.ios)
        self.source = opening.open_source(request, trust_remote_code, progress)
        task = tasks.for_model(self.source, request.settings)
        self.settings, self.notes = task.settings, (*self.source.notes, *task.notes(request.settings))
        self._checker = None if prompts is None else Checker(self.source, task, prompts, request.gate, progress)
        disk.check_room(folder, _least_bytes(task.load(self.source), self.settings))
        self._planner = Planner(self.source, self.settings, request.tuning.get("calibration"), progress)
        # The export comes first, because it is quick and may refuse the model.
        graphs = [self._planner.graph(self.settings, function) for function in task.interface.functions]
        if pinned := request.tuning.get("tensor_formats"):
            inventory.check_patterns(graphs[0], Compression("int8", tensor_formats=pinned))

    def write(self, path: Path, settings: Settings, home: Path) -> Built:
        """`home` is the folder in which the package will end up."""
        source = self.source
        plans = {
            function: self._planner.plan(settings, function) for function in tasks.of(settings).interface.functions
        }
        functions = {
            name: Lowered(plan, lowering.lower_plan(plan, settings, self._progress)) for name, plan in plans.items()
        }
        if settings.weights:
            # Compression takes long, so a size that even the narrowest codes cannot meet is refused first.
            bits = CODE_BITS[settings.weights]
            partition(list(functions.values()), settings.max_size, lambda weight: weight.tensor.numel() * bits // 8)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                compressed = self._compress(settings, Path(scratch))
                packed = compressed.tensors if compressed else {}
                metadata = dataclasses.replace(
                    provenance.describe(source, self._request, settings, home),
                    weight_errors={name: weight.error for name, weight in packed.items()},
                    repairs=self._planner.repairs(settings),
                    routers=self._planner.routers(settings),
                )
                encoded = {name: CompressedWeight(tensor) for name, tensor in packed.items()}
                widened = weight_file.widened(functions.values()) if settings.precision == "fp16" else {}
                writer.write(path, functions, widened | encoded, metadata, tasks.of(settings).name, self._progress)
            source.save_tokenizer(filenames.tokenizer_of(path))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(f"The package cannot be written: {error.strerror}.", "Make room on its disk.") from error
        self._progress("Linting")
        bundle = Bundle.open(path)
        findings = lint(bundle.whole)
        for package in bundle.packages if settings.max_size else ():
            findings += static_findings(package)
        if faults := [finding.message for finding in findings if finding.severity == "error"]:
            raise ConversionError(f"Core ML would refuse the package: {faults[0]}")
        return Built(bundle, compressed)

    def check(self, built: Built) -> Report:
        assert self._checker is not None
        return self._checker.check(built.bundle, built.compressed.budget_for if built.compressed else None)

    def _compress(self, settings: Settings, scratch: Path) -> "Compressed | None":
        if not settings.weights:
            return None
        from convert_cli.compress.pipeline import compress

        compression = self._request.compression(settings)
        return compress(self.source, self._planner.plan, compression, settings, scratch, self._progress)


def _least_bytes(model: Any, settings: Settings) -> int:
    bits = CODE_BITS[settings.weights] if settings.weights else 16 if settings.precision == "fp16" else 32
    return sum(parameter.numel() for parameter in model.get_decoder().parameters()) * bits // 8
