"""Exports a model, measures its ranges and plans its graphs, doing each once for all the packages that need it."""

from functools import cached_property
from typing import Any

import numpy as np
from torch.fx import Graph

from convert_cli import backends, tasks
from convert_cli.compress import rotation
from convert_cli.compress.options import ROTATED_FORMATS
from convert_cli.errors import ConversionError
from convert_cli.export import pipeline as exporting
from convert_cli.export import routers
from convert_cli.interface import LONGEST_AXIS
from convert_cli.precision import measuring, text
from convert_cli.precision.plan import Repaired, repair
from convert_cli.progress import Progress
from convert_cli.repairs import Repair
from convert_cli.settings import Settings
from convert_cli.source.model import Source


class Planner:
    def __init__(self, source: Source, settings: Settings, calibration: str | None, progress: Progress) -> None:
        """`settings` gives the form of the packages, and `calibration` is text to measure on as well."""
        self._source, self._settings, self._progress = source, settings, progress
        self._text = calibration or ""
        self._graphs: dict[Any, Graph] = {}
        self._plans: dict[Any, tuple[exporting.Plan, tuple[Repair, ...], bool]] = {}
        self.companions = {
            name: Planner(source, own, None, progress) for name, own in tasks.of(settings).companions.items()
        }

    def graph(self, settings: Settings, function: str | None = None) -> Graph:
        """As exported. Without `function`, it is that of the package's default function."""
        task = tasks.of(settings)
        function = function or task.interface.default_function
        if (form := (function, task.flags)) not in self._graphs:
            self._progress("Exporting with torch.export")
            step = task.step(task.load(self._source, **exporting.IMPLEMENTATIONS), function)
            graph = exporting.export(step, task.interface.functions[function])
            backends.of(settings).check_supported(graph)
            self._graphs[form] = graph
        return self._graphs[form]

    def plan(self, settings: Settings, function: str | None = None) -> exporting.Plan:
        return self._planned(settings, function)[0]

    def repairs(self, settings: Settings) -> tuple[Repair, ...]:
        first, *others = (self._planned(settings, function)[1] for function in tasks.of(settings).interface.functions)
        if any(set(other) != set(first) for other in others):
            raise ConversionError("The static functions need different repairs for fp16.", "Leave out --static.")
        return first

    def routers(self, settings: Settings) -> tuple[str, ...]:
        return routers.find(self.graph(settings))

    def stream_is_rotated(self, settings: Settings) -> bool:
        first, *others = (self._planned(settings, name)[2] for name in tasks.of(settings).interface.functions)
        if any(other != first for other in others):
            raise ConversionError("The static functions cannot share their compressed weights.", "Leave out --static.")
        return first

    def _planned(self, settings: Settings, function: str | None) -> tuple[exporting.Plan, tuple[Repair, ...], bool]:
        graph = self.graph(settings, function)
        rotates, for_neural_engine = settings.weights in ROTATED_FORMATS, tasks.of(settings).interface.for_neural_engine
        if (key := (graph, settings.precision, rotates)) not in self._plans:
            repaired = self._repaired(graph, settings)
            is_rotated = rotates and rotation.rewrite(repaired.graph, adds_products=not for_neural_engine)
            most_weights = backends.of(self._settings).most_weights(self._settings)
            most_rows = LONGEST_AXIS if for_neural_engine else None
            plan = exporting.plan(
                repaired.graph, tasks.of(settings).interface, function, most_weights, repaired.stream_scale, most_rows
            )
            self._plans[key] = plan, repaired.repairs, is_rotated
        return self._plans[key]

    def _repaired(self, graph: Graph, settings: Settings) -> Repaired:
        # States are fp16 in any package.
        task = tasks.of(self._settings)
        measured = self._measurements if settings.precision == "fp16" or task.has_states else measuring.Measurements()
        return repair(graph, measured, settings.precision, task.has_fp16_output)

    @cached_property
    def _measurements(self) -> measuring.Measurements:
        task = tasks.of(tasks.of(self._settings).for_measuring(text.BUDGET))
        graph = self.graph(task.settings)
        measured, context = measuring.Measurements(), self._settings.tokens
        if task.takes_text:
            length = task.fixed_call_length or measuring.call_length(graph, task.size)
            measured = measuring.measure(
                graph, task.first_feed, length, context, self._source, self._text, self._progress
            )
        outputs = [np.asarray(planner._measurements.output) for planner in self.companions.values()]
        if feed := task.sample_feed(outputs):
            measuring.measure_sample(graph, feed, context, task.takes_text, measured, self._progress)
        return measured
