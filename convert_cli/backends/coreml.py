"""The Core ML back end, which writes a .mlpackage or a folder of them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.fx import Graph

from convert_cli import tasks
from convert_cli.backends.backend import Backend
from convert_cli.calls import Runtime
from convert_cli.compress.options import CODE_BITS
from convert_cli.device import bandwidth, fit, memory
from convert_cli.errors import ConversionError
from convert_cli.lint.pipeline import lint
from convert_cli.lint.rules import static_findings
from convert_cli.package import filenames, manifest, names
from convert_cli.package.bundle import Bundle
from convert_cli.package.metadata import Metadata
from convert_cli.package.program import Value
from convert_cli.package.saved import Choice, DecodedWeight
from convert_cli.progress import Progress
from convert_cli.runtime import driver, selection
from convert_cli.settings import GateOptions, Settings
from convert_cli.simulator.constants import Constants
from convert_cli.source.deferred import PIECE_ELEMENTS

if TYPE_CHECKING:
    from convert_cli.assemble.stitch import Lowered
    from convert_cli.compress.compressed_tensor import CompressedTensor
    from convert_cli.export.pipeline import Plan


class CoreMLBackend(Backend[Bundle]):
    def choose_runtime(self, name: str, settings: Settings) -> str:
        return selection.choose_runtime(name, settings.ios)

    def check_supported(self, graph: Graph) -> None:
        from convert_cli.lower import pipeline

        pipeline.check_supported(graph)

    def most_weights(self, settings: Settings) -> int | None:
        # A section then fills at most a quarter of a package in fp16, which leaves little room unused.
        return settings.max_size and settings.max_size // 8

    def lower(self, plans: Mapping[str, "Plan"], settings: Settings, progress: Progress) -> dict[str, "Lowered"]:
        from convert_cli.assemble.partition import partition
        from convert_cli.assemble.stitch import Lowered
        from convert_cli.lower import pipeline

        functions = {name: Lowered(plan, pipeline.lower_plan(plan, settings, progress)) for name, plan in plans.items()}
        if settings.weights:
            # A size that even the narrowest codes cannot meet is refused before they are computed.
            bits = CODE_BITS[settings.weights]
            partition(list(functions.values()), settings.max_size, lambda weight: weight.tensor.numel() * bits // 8)
        return functions

    def write(
        self,
        path: Path,
        lowered: Mapping[str, "Lowered"],
        packed: Mapping[str, "CompressedTensor"],
        metadata: Metadata,
        progress: Progress,
    ) -> None:
        from convert_cli.assemble import weight_file, writer
        from convert_cli.assemble.compressed_weights import CompressedWeight

        settings = metadata.settings
        encoded = {name: CompressedWeight(tensor) for name, tensor in packed.items()}
        widened = weight_file.widened(lowered.values()) if settings.precision == "fp16" else {}
        writer.write(path, lowered, widened | encoded, metadata, tasks.of(settings).name, progress)

    def open(self, path: Path) -> Bundle:
        return Bundle.open(path)

    def lint(self, saved: Bundle) -> None:
        findings = lint(saved.whole)
        for package in saved.packages if filenames.is_split(saved.path) else ():
            findings += static_findings(package)
        if faults := [finding.message for finding in findings if finding.severity == "error"]:
            raise ConversionError(f"Core ML would refuse the package: {faults[0]}")

    def run(self, saved: Bundle, options: GateOptions) -> Runtime:
        return driver.open_bundle(saved, options)

    def notes(self, saved: Bundle) -> tuple[str, ...]:
        return fit.notes(saved)

    def cost(self, saved: Bundle) -> tuple[int, int]:
        return memory.estimate(saved).total, bandwidth.read_per_token(saved)

    def can_rewind(self, saved: Bundle) -> bool:
        return manifest.can_rewind(saved.packages[0])

    def choices(self, saved: Bundle) -> dict[str, Choice]:
        found = {}
        for function in saved.whole.functions.values():
            counts: Counter[str] = Counter()
            for indices in (op.outputs[1].name for op in function.body.ops if op.type == "topk"):
                if routers := [router for router in saved.metadata.routers if names.is_within(indices, router)]:
                    router = max(routers, key=len)
                    found[indices] = router, counts[router]
                    counts[router] += 1
        return found

    def decoded(self, saved: Bundle) -> Mapping[str, DecodedWeight]:
        constants = Constants()

        def pieces(value: Value) -> Iterator[torch.Tensor]:
            return (piece.reshape(-1, *shape(value)[1:]) for _, piece in constants.weight(value).pieces(PIECE_ELEMENTS))

        def shape(value: Value) -> tuple[int, ...]:
            """The kernel of a 1x1 convolution is a matrix with two further axes."""
            sizes = tuple(size or 0 for size in value.type.shape)
            return sizes[:2] if sizes[2:] == (1, 1) else sizes

        return {
            value.name: DecodedWeight(
                shape(value),
                torch.float16 if value.type.dtype == "fp16" else torch.float32,
                partial(pieces, value),
            )
            for value in (op.outputs[0] for op in saved.whole.function().body.ops if op.is_constexpr)
        }

    def weight_files(self, saved: Bundle) -> list[Path]:
        return [package.path / filenames.WEIGHTS for package in saved.packages]
