"""The steps of a gate. A task supplies one, and `convert`, `compare` and `verify` call it without knowing which."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from convert_cli.errors import InputError
from convert_cli.package.saved import Saved
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Report
from convert_cli.parity.saved_schema import Inputs
from convert_cli.settings import GateOptions, names
from convert_cli.source.model import Source
from convert_cli.validation import flag

# A fresh package was converted by the command that is checking it, and a foreign one by another tool.
History = Literal["fresh", "stored", "foreign"]
# From the loss that was measured and its limit, the bits per weight that would meet it.
BudgetFor = Callable[[float, float], float | None]

Probes = TypeVar("Probes")
Results = TypeVar("Results")


def refuse_other_limits(options: GateOptions, own: Sequence[str], purpose: str) -> None:
    """A limit on what a gate does not measure could never fail."""
    for name in names(GateOptions):
        if name.startswith(("min_", "max_")) and name not in own and getattr(options, name) is not None:
            raise InputError(f"{flag(name)} does not apply to {purpose}.", f"These do: {', '.join(map(flag, own))}.")


class Gate(ABC, Generic[Probes, Results]):
    @abstractmethod
    def probes(self, source: Source, prompts: Sequence[Prompt]) -> Probes:
        """The inputs that both sides get. This is quick, so that a bad prompt is refused before a conversion."""

    def quick_probes(self, source: Source, probes: Probes, bundle: Saved) -> Probes | None:
        """Cheaper probes, on which this package may pass a conversion's gate. It fails only on the whole ones."""
        return None

    @abstractmethod
    def reference(self, source: Source, probes: Probes) -> Results:
        """What PyTorch gives. All the packages of one model share it."""

    @abstractmethod
    def with_weights_of(self, bundle: Saved, results: Results, source: Source, scratch: Path | None) -> Results:
        """For a compressed package, adds what PyTorch gives with that package's weights."""

    @abstractmethod
    def check(self, bundle: Saved, results: Results, history: History, budget_for: BudgetFor | None = None) -> Report:
        """Runs the package, and holds it to the limits."""

    @abstractmethod
    def serialise(self, results: Results, inputs: Inputs) -> bytes:
        """The results as a file, to verify against without the model."""

    @abstractmethod
    def load(self, path: Path) -> tuple[Results, str, Inputs]:
        """Saved results, the model's fingerprint and what else they depend on."""

    @abstractmethod
    def saved_for(self, bundle: Saved, results: Results, tokenizer: Any) -> Results | None:
        """The saved results that apply to this package, or None if they are for other compressed weights.

        `tokenizer` is the one beside the package, or None if that is at fault.
        """
