"""Runs the gate on the packages that one model gives. They share one run of the reference."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from convert_cli.package.bundle import Bundle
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

    @cached_property
    def reference(self) -> Any:
        return self._gate.reference(self._source, self._probes)

    def check(self, bundle: Bundle, budget_for: BudgetFor | None) -> Report:
        results = self._gate.with_weights_of(bundle, self.reference, self._source, bundle.path.parent)
        report = self._gate.check(bundle, results, "fresh", budget_for)
        return dataclasses.replace(report, notes=(*report.notes, *self._source.notes))
