"""Runs the gate on the packages that one model gives. They share one run of the reference."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from convert_cli.errors import ConversionError
from convert_cli.package.saved import Saved
from convert_cli.parity.gate import BudgetFor
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Report
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions
from convert_cli.source.model import Source
from convert_cli.tasks.task import Task


class Checker:
    def __init__(
        self, source: Source, task: Task, prompts: Sequence[Prompt], options: GateOptions, progress: Progress
    ) -> None:
        """The probes are built at once, so that a bad prompt is refused before the conversion."""
        self._source, self._gate = source, task.gate(options, progress)
        self._probes = self._gate.probes(source, prompts)
        # PyTorch's results on the quick probes and on the whole ones, once each is needed.
        self._references: dict[bool, Any] = {}

    def check(self, bundle: Saved, budget_for: BudgetFor | None) -> Report:
        if quick := self._gate.quick_probes(self._source, self._probes, bundle):
            # Quick probes are not texts, and a model's code need not allow for them. The whole ones then decide.
            with suppress(ConversionError):
                if (report := self._check(bundle, quick, budget_for)).verdict == "pass":
                    return report
        return self._check(bundle, self._probes, budget_for)

    def _check(self, bundle: Saved, probes: Any, budget_for: BudgetFor | None) -> Report:
        if (is_whole := probes is self._probes) not in self._references:
            self._references[is_whole] = self._gate.reference(self._source, probes)
        results = self._gate.with_weights_of(bundle, self._references[is_whole], self._source, bundle.path.parent)
        report = self._gate.check(bundle, results, "fresh", budget_for)
        return dataclasses.replace(report, notes=(*report.notes, *self._source.notes))
