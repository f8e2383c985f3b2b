"""Runs the samples of many ops, and keeps the outcomes so that a sweep can be continued."""

import json
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance.aten import catalogue, trial
from conformance.aten.sample import Sample
from conformance.aten.trial import Converter, Outcome, Verdict


@dataclass(frozen=True)
class Case:
    op: str
    number: int
    dynamic: bool
    sample: Sample

    def __str__(self) -> str:
        return f"{self.op} #{self.number} {'dynamic' if self.dynamic else 'static'}"


def cases_of(op: str) -> list[Case]:
    """In a seeded order, so that the first few stand for the rest. Those with an empty operand go last."""
    samples = list(enumerate(catalogue.samples_of(catalogue.core_ops()[op])))
    random.Random(0).shuffle(samples)
    samples.sort(key=lambda entry: not all(x.numel() for x in (*entry[1].inputs, *entry[1].constants)))
    return [
        Case(op, number, dynamic, sample)
        for number, sample in samples
        for dynamic in (False, True)
        if not dynamic or trial.can_be_dynamic(sample)
    ]


def _read(journal: Path | None) -> dict[str, Outcome]:
    lines = journal.read_text().splitlines() if journal is not None and journal.exists() else []
    return {name: Outcome(Verdict[verdict], *rest) for name, verdict, *rest in map(json.loads, lines)}


def run(
    cases: Iterable[Case],
    converter: Converter,
    journal: Path | None = None,
    report: Callable[[Case, Outcome], None] = lambda case, outcome: None,
) -> dict[Case, Outcome]:
    """The outcome of each case. Those in `journal` are not run again, and new ones are added to it."""
    cases, done = list(cases), _read(journal)
    for dynamic in (False, True):
        pending = [case for case in cases if case.dynamic == dynamic and str(case) not in done]
        for start in range(0, len(pending), trial.BATCH):
            batch = pending[start : start + trial.BATCH]
            for case, outcome in zip(
                batch, trial.run([case.sample for case in batch], dynamic, converter), strict=True
            ):
                done[str(case)] = outcome
                report(case, outcome)
                if journal is not None:
                    with journal.open("a") as file:
                        print(json.dumps([str(case), outcome.verdict.name, outcome.reason, outcome.resized]), file=file)
    return {case: done[str(case)] for case in cases}
