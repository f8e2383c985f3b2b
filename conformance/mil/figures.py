"""Turns the results of a run into the figures of docs/simulator.md."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import coremltools
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

from conformance.mil.plugin import Result
from conformance.mil.stand_in import IMPLEMENTED, TIGHT

PAGE = Path(__file__).parents[2] / "docs" / "simulator.md"
_SECTION = re.compile(r"(<!-- figures -->\n).*(<!-- end of figures -->)", re.DOTALL)


def _passed(result: Result) -> bool:
    return result.outcome == "passed" and result.trace.predictions > 0


_ROWS: dict[str, Callable[[Result], int]] = {
    "Cases that ran a package and passed": _passed,
    "Outputs that they compared": lambda result: _passed(result) * result.trace.comparisons,
    f"Of those, within {TIGHT} absolute plus {TIGHT:.0%}": lambda result: (
        _passed(result) * result.trace.tight_comparisons
    ),
    "Cases that failed": lambda result: result.outcome == "failed",
    "Cases that fail on purpose": lambda result: result.outcome == "departs",
    "Cases that need what is not modelled": lambda result: result.outcome == "not modelled",
    "Cases that Apple skips or expects to fail": lambda result: result.outcome == "skipped",
    "Cases that run no package": lambda result: result.outcome == "passed" and not _passed(result),
}


def figures(results: Sequence[Result], sample: int | None) -> str:
    cases = "every case" if sample is None else f"up to {sample} cases of each test (`--sample {sample} --publish`)"
    lines = [f"With coremltools {coremltools.__version__}, {cases}:", "", "| | fp32 | fp16 |", "| --- | ---: | ---: |"]
    for title, count in _ROWS.items():
        sums = (sum(count(result) for result in results if result.precision == each) for each in ("fp32", "fp16"))
        lines.append(f"| {title} | {' | '.join(f'{total:,}' for total in sums)} |")

    lines += ["", f"The simulator implements {len(IMPLEMENTED)} ops.", ""]
    tested = {
        precision: {
            op for result in results if _passed(result) and result.precision == precision for op in result.trace.ops
        }
        for precision in ("fp32", "fp16")
    }
    defined = {name for name in SSAOpRegistry.core_ops if "const" not in name.split("_")}
    for title, ops in (
        ("In no passing case", IMPLEMENTED - tested["fp32"] - tested["fp16"]),
        ("In passing fp16 cases only", tested["fp16"] - tested["fp32"]),
        ("Defined by coremltools and not implemented", defined - IMPLEMENTED),
    ):
        lines.append(f"- {title}: {_names(ops)}.")

    lines += ["", "| Cases that fail on purpose | Why |", "| ---: | --- |"]
    reasons = Counter(result.reason for result in results if result.outcome == "departs")
    lines += [f"| {count} | {reason} |" for reason, count in reasons.most_common()]
    return "\n".join(lines) + "\n"


def publish(text: str) -> None:
    PAGE.write_text(_SECTION.sub(lambda match: match[1] + text + match[2], PAGE.read_text()))


def _names(ops: Iterable[str]) -> str:
    return ", ".join(f"`{op}`" for op in sorted(ops)) or "none"
