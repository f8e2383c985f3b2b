"""The gate of any package that answers a text with one vector. Its task supplies texts, model and metric."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convert_cli.errors import InputError
from convert_cli.package.saved import Saved
from convert_cli.parity import quantised_reference, vector_cases, vector_judging, vector_reference, vector_saved
from convert_cli.parity.gate import BudgetFor, Gate, History, refuse_other_limits
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Report
from convert_cli.parity.saved_schema import Inputs
from convert_cli.parity.vector_reference import Cases, Results
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions
from convert_cli.source.model import Source
from convert_cli.tasks.vector import VectorTask


@dataclasses.dataclass(frozen=True)
class VectorGate(Gate[Cases, Results]):
    task: VectorTask
    options: GateOptions
    progress: Progress

    def __post_init__(self) -> None:
        own = [measure.option for measure in self.task.measures(None) if measure.option]
        refuse_other_limits(self.options, own, self.task.purpose)

    def probes(self, source: Source, prompts: Sequence[Prompt]) -> Cases:
        if not self.task.recognises(source):
            raise InputError(
                f"The package is for {self.task.purpose}, and {source.location} is not.", "Give its model."
            )
        usage = self.task.usage_of(source)
        return Cases(vector_cases.build(source, self.task, usage, prompts), usage)

    def reference(self, source: Source, probes: Cases) -> Results:
        model = self.task.load(source)
        return Results(probes, vector_reference.run(self.task, model, probes, source.fingerprint, self.progress))

    def with_weights_of(self, bundle: Saved, results: Results, source: Source, scratch: Path | None) -> Results:
        if not bundle.metadata.weight_errors:
            return results
        model, digest = self.task.load(source), quantised_reference.digest(bundle)
        with tempfile.TemporaryDirectory(prefix="coreml-convert-", dir=scratch) as folder:
            quantised_reference.substitute(model, bundle, Path(folder), self.progress)
            quantised = vector_reference.run(self.task, model, results.given, digest, self.progress)
        return dataclasses.replace(results, quantised=quantised)

    def check(self, bundle: Saved, results: Results, history: History, budget_for: BudgetFor | None = None) -> Report:
        return vector_judging.check(self.task, bundle, results, self.options, history, self.progress)

    def serialise(self, results: Results, inputs: Inputs) -> bytes:
        return vector_saved.serialise(results, self._form, inputs)

    def load(self, path: Path) -> tuple[Results, str, Inputs]:
        results, inputs = vector_saved.load(path, self._form)
        return results, results.original.fingerprint, inputs

    def saved_for(self, bundle: Saved, results: Results, tokenizer: Any) -> Results | None:
        if not bundle.metadata.weight_errors:
            return dataclasses.replace(results, quantised=None)
        is_same = results.quantised and results.quantised.fingerprint == quantised_reference.digest(bundle)
        return results if is_same else None

    @property
    def _form(self) -> str:
        return f"{self.task.flags} for {self.task.purpose}"
