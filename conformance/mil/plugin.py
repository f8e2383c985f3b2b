"""The pytest plugin that picks Apple's test cases and gives each an outcome."""

import gc
import random
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass

import coremltools
import numpy as np
import pytest
import torch

from conformance.mil.departures import departure
from conformance.mil.stand_in import StandIn, Trace

# It holds coremltools to a time limit, which a busy machine misses, and it runs no package.
_TIMED = "test_efficient_type_inference"


@dataclass(frozen=True)
class Result:
    """`outcome` is pytest's, or "not modelled" or "departs", which come with a `reason`."""

    test: str
    precision: str
    outcome: str
    reason: str
    trace: Trace


class Plugin:
    def __init__(self, sample: int | None) -> None:
        self.results: list[Result] = []
        self._sample = sample
        self._not_modelled: dict[str, str] = {}
        self._stand_in = StandIn()
        self._patch = pytest.MonkeyPatch()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self._stand_in.install(self._patch)
        # Some tests are marked, as they are imported, to be skipped on an old macOS, and so anywhere but on a Mac.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(coremltools.utils, "_macos_version", lambda: (26, 0))
            return (yield)

    def pytest_collection_finish(self) -> None:
        # ct.convert ends with a full collection, which would otherwise visit every test case each time.
        gc.freeze()

    def pytest_unconfigure(self) -> None:
        self._patch.undo()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        groups = defaultdict(list)
        for item in items:
            groups[_function(item), _precision(item)].append(item)
        draw, most = random.Random(0), self._sample or len(items)
        chosen = {item for group in groups.values() for item in draw.sample(group, min(most, len(group)))}
        items[:] = [item for item in items if item in chosen and item.name != _TIMED]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # The other cases of a test need the same op, and there are thousands of them.
        self._stand_in.trace = Trace(not_modelled=self._not_modelled.get(_function(item), ""))
        if self._stand_in.trace.not_modelled:
            pytest.skip()
        np.random.seed(0)
        torch.manual_seed(0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" or not report.passed:
            trace = self._stand_in.trace
            outcome: str = report.outcome
            reason = ""
            if trace.not_modelled:
                outcome, reason = "not modelled", trace.not_modelled
                self._not_modelled[_function(item)] = reason
            elif report.failed and call.excinfo and (known := departure(item.nodeid, call.excinfo.exconly())):
                outcome, reason = "departs", known.reason
            if reason:
                report.outcome, report.longrepr = "skipped", (item.nodeid, 0, reason)
            precision = "fp16" if trace.has_fp16 else _precision(item)
            self.results.append(Result(item.nodeid, precision, outcome, reason, trace))
        return report


def _function(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]


def _precision(item: pytest.Item) -> str:
    """Tests that take no backend convert at coremltools' default, fp16."""
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return getattr(backend, "precision", "fp16")
