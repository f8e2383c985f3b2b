"""The gate of a causal language model, which compares logits on prompts and on PyTorch's replies to them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convert_cli import backends
from convert_cli.package.saved import Saved
from convert_cli.parity import drafting, judging, quantised_reference, reference, saved, skipping, spelling, suite
from convert_cli.parity.gate import BudgetFor, Gate, History, refuse_other_limits
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Limits, Report
from convert_cli.parity.reference import Reference
from convert_cli.parity.saved_schema import Inputs
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions, names
from convert_cli.source import configuration
from convert_cli.source.model import Source
from convert_cli.tasks.cached import FULL_CONTEXT
from convert_cli.tasks.probes import Probe
from convert_cli.tasks.text import TextTask


@dataclasses.dataclass(frozen=True)
class TextGate(Gate[tuple[Probe, ...], Reference]):
    task: TextTask
    options: GateOptions
    progress: Progress

    def __post_init__(self) -> None:
        refuse_other_limits(self.options, names(Limits), "a language model")

    def probes(self, source: Source, prompts: Sequence[Prompt]) -> tuple[Probe, ...]:
        return suite.build(source, self.task, prompts)

    def quick_probes(self, source: Source, probes: tuple[Probe, ...], bundle: Saved) -> tuple[Probe, ...] | None:
        backend, settings = backends.of(self.task.settings), self.task.settings
        # What a recurrent state holds comes from every token before, and compression's loss is measured on real text.
        if not (self.task.can_skip and backend.can_rewind(bundle)) or bundle.metadata.weight_errors:
            return None
        if backend.choose_runtime(self.options.runtime, settings) != "simulator":
            return None
        windows = configuration.windows(source.config)
        fills = {probe: skipping.shortened(probe, windows) for probe in probes if probe.name.endswith(FULL_CONTEXT)}
        quick = tuple(self.task.suited(short) if (short := fills.get(probe)) else probe for probe in probes)
        return None if quick == probes else quick

    def reference(self, source: Source, probes: tuple[Probe, ...]) -> Reference:
        return reference.run(source, drafting.with_replies(source, probes, self.task, self.progress), self.progress)

    def with_weights_of(self, bundle: Saved, results: Reference, source: Source, scratch: Path | None) -> Reference:
        return quantised_reference.added(results, source, bundle, self.progress, scratch)

    def check(self, bundle: Saved, results: Reference, history: History, budget_for: BudgetFor | None = None) -> Report:
        return judging.check(bundle, results, self.options, self.progress, budget_for, history)

    def serialise(self, results: Reference, inputs: Inputs) -> bytes:
        return saved.serialise(results, self.task.settings, inputs)

    def load(self, path: Path) -> tuple[Reference, str, Inputs]:
        results, inputs = saved.load(path, self.task.settings)
        return results, results.fingerprint, inputs

    def saved_for(self, bundle: Saved, results: Reference, tokenizer: Any) -> Reference | None:
        if tokenizer:
            results = dataclasses.replace(results, continuation=spelling.continuation(tokenizer))
        if not bundle.metadata.weight_errors:
            return dataclasses.replace(results, quantised=None)
        is_same = results.quantised and results.quantised.fingerprint == quantised_reference.digest(bundle)
        return results if is_same else None
