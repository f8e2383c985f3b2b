"""The Core AI back end, which writes a bundle for apple/coreai-models."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal
from torch.fx import Graph

from convert_cli.backends.backend import Backend
from convert_cli.calls import Runtime
from convert_cli.coreai import contract, decoding, stop_tokens
from convert_cli.coreai.bundle import AIBundle
from convert_cli.coreai.run import engine
from convert_cli.coreai.summary import summarise
from convert_cli.errors import ConversionError, InputError
from convert_cli.package import filenames
from convert_cli.package.metadata import Metadata
from convert_cli.package.saved import Choice, DecodedWeight
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions, Settings
from convert_cli.source.model import Source

if TYPE_CHECKING:
    from convert_cli.compress.compressed_tensor import CompressedTensor
    from convert_cli.coreai.lower.function import LoweredFunction
    from convert_cli.export.pipeline import Plan

# apple/coreai-models advises this as the most for iOS, in the guidance of its `working-with-coreai`.
_IOS_BYTES = 2 * 10**9


class CoreAIBackend(Backend[AIBundle]):
    def choose_runtime(self, name: str, settings: Settings) -> str:
        if name not in ("auto", engine.SAVED, engine.WIDENED):
            raise InputError(
                f"--runtime {name} is for Core ML, and {settings.target} is a Core AI target.",
                f"Leave it out, or give {engine.SAVED} or {engine.WIDENED}.",
            )
        return name

    def check_supported(self, graph: Graph) -> None:
        from convert_cli.coreai.lower import section

        section.check_supported(graph)

    def most_weights(self, settings: Settings) -> int:
        # A larger table is split by rows, so that the gate can hold a part of it in fp32.
        return engine.STAGE_WEIGHTS

    def lower(self, plans: Mapping[str, "Plan"], settings: Settings, progress: Progress) -> "LoweredFunction":
        from convert_cli.coreai.lower import function

        (plan,) = plans.values()
        return function.build(plan, settings.precision == "fp16", progress)

    def write(
        self,
        path: Path,
        lowered: "LoweredFunction",
        packed: Mapping[str, "CompressedTensor"],
        metadata: Metadata,
        progress: Progress,
    ) -> None:
        from convert_cli.coreai.lower import writer

        writer.write(path, lowered, packed, metadata, progress)

    def save_tokenizer(self, path: Path, source: Source) -> None:
        super().save_tokenizer(path, source)
        stop_tokens.declare(filenames.tokenizer_of(path), source.tokenizer, source.stop_ids)

    def open(self, path: Path) -> AIBundle:
        return AIBundle.open(path)

    def lint(self, saved: AIBundle) -> None:
        if faults := [*contract.faults(saved, summarise(saved)), *contract.faults_of_files(saved)]:
            raise ConversionError(f"Apple's Swift package would refuse the bundle: {faults[0]}")

    def damage(self, saved: AIBundle) -> list[str]:
        return list(contract.damage(saved))

    def run(self, saved: AIBundle, options: GateOptions) -> Runtime:
        if faults := contract.faults(saved, summary := summarise(saved)):
            raise InputError(f"Apple's engines cannot run {saved.path}: {faults[0]}", "Convert the model again.")
        return engine.CoreAI(saved, summary, self.choose_runtime(options.runtime, saved.metadata.settings))

    def notes(self, saved: AIBundle) -> tuple[str, ...]:
        notes = [f"Estimated memory on a device: {decimal(self.cost(saved)[0])}, and activations."]
        if saved.metadata.settings.target.startswith("ios") and saved.bytes > _IOS_BYTES:
            notes.append(f"Apple advises under {decimal(_IOS_BYTES)} for iOS. `--weights` makes a smaller bundle.")
        if missed := stop_tokens.undeclared(filenames.tokenizer_of(saved.path), saved.metadata.stop_ids):
            notes.append(f"Apple's package will not stop at the ordinary tokens {missed}, so the app has to.")
        return tuple(notes)

    def cost(self, saved: AIBundle) -> tuple[int, int]:
        summary = summarise(saved)
        return sum(summary.memory(saved.metadata.settings.tokens).values()), summary.read_per_token

    def can_rewind(self, saved: AIBundle) -> bool:
        return summarise(saved).can_rewind

    def choices(self, saved: AIBundle) -> dict[str, Choice]:
        return saved.choices

    def decoded(self, saved: AIBundle) -> Mapping[str, DecodedWeight]:
        with saved.program() as program:
            return decoding.decoded(program)

    def weight_files(self, saved: AIBundle) -> list[Path]:
        return [saved.file.path]
