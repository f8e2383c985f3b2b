"""What every back end provides. It imports its writer only when asked, so that reading and running need none."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch.fx import Graph

from convert_cli.calls import Runtime
from convert_cli.package import filenames
from convert_cli.package.metadata import Metadata
from convert_cli.package.saved import Choice, DecodedWeight, Saved
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions, Settings
from convert_cli.source.model import Source

if TYPE_CHECKING:
    from convert_cli.compress.compressed_tensor import CompressedTensor
    from convert_cli.export.pipeline import Plan

Own = TypeVar("Own", bound=Saved)


class Backend(ABC, Generic[Own]):
    @abstractmethod
    def choose_runtime(self, name: str, settings: Settings) -> str:
        """What `--runtime` means on this machine. A runtime that cannot run such an output is refused."""

    @abstractmethod
    def check_supported(self, graph: Graph) -> None:
        """Refuses, by name, the ops of an exported graph that cannot be expressed."""

    @abstractmethod
    def most_weights(self, settings: Settings) -> int | None:
        """How many weights a section of the plan may hold."""

    @abstractmethod
    def lower(self, plans: Mapping[str, "Plan"], settings: Settings, progress: Progress) -> Any:
        """The functions without their weights. This comes before compression, which takes long."""

    @abstractmethod
    def write(
        self, path: Path, lowered: Any, packed: Mapping[str, "CompressedTensor"], metadata: Metadata, progress: Progress
    ) -> None:
        """`packed` holds the compressed weights by their paths."""

    def save_tokenizer(self, path: Path, source: Source) -> None:
        source.save_tokenizer(filenames.tokenizer_of(path))

    @abstractmethod
    def open(self, path: Path) -> Own: ...

    @abstractmethod
    def lint(self, saved: Own) -> None:
        """Raises an error if a device would refuse it."""

    def damage(self, saved: Own) -> list[str]:
        """What its own checksums say has changed since it was written."""
        return []

    @abstractmethod
    def run(self, saved: Own, options: GateOptions) -> Runtime: ...

    @abstractmethod
    def notes(self, saved: Own) -> tuple[str, ...]:
        """How it fits a device."""

    @abstractmethod
    def cost(self, saved: Own) -> tuple[int, int]:
        """The bytes of memory that it needs on a device, and the bytes that are read to decode a token."""

    @abstractmethod
    def can_rewind(self, saved: Own) -> bool:
        """Whether a call may go back to an earlier position."""

    @abstractmethod
    def choices(self, saved: Own) -> dict[str, Choice]:
        """The values that hold the routers' choices, in any of its functions."""

    @abstractmethod
    def decoded(self, saved: Own) -> Mapping[str, DecodedWeight]:
        """The compressed weights, by the names that their origins give."""

    @abstractmethod
    def weight_files(self, saved: Own) -> list[Path]: ...
