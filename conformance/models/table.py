"""Writes the sweep's results into docs/models.md."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers

_PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_MARK = "<!-- `make models` writes the rest of this page. -->"
_PACKAGES = {"fixed": "fixed-length", "stateful": "stateful"}
_WORDS = {"refused": "refused", "fail": "fails the gate", "untried": "not tried", "crash": "crashes"}
# The type of each real checkpoint that the sweep runs.
REAL = {"HuggingFaceTB/SmolLM2-135M-Instruct": "llama", "openai-community/gpt2": "gpt2"}


def write(results: dict[str, dict[str, Any]]) -> str:
    """Returns the totals."""
    types = [name for name in results if name not in REAL]
    passes = {kind: sum(results[name].get(kind, {}).get("status") == "pass" for name in types) for kind in _PACKAGES}
    totals = (
        f"Of the {len(types)} causal language model types in transformers {transformers.__version__}, "
        f"{passes['fixed']} pass the gate fixed-length and {passes['stateful']} stateful."
    )
    if waiting := sum(kind not in results[name] for name in types for kind in _PACKAGES):
        totals += f" {waiting} of the {2 * len(types)} packages have not been tried."
    lines = [totals, "", "| type | weights | fixed-length | stateful |", "| --- | --- | --- | --- |"]
    for name in [*REAL, *types]:
        cells = " | ".join(_cell(results[name].get(kind)) for kind in _PACKAGES)
        lines.append(f"| `{REAL.get(name, name)}` | {f'real: {name}' if name in REAL else 'tiny, random'} | {cells} |")
    lines += ["", "### Causes", "", "| type | package | cause |", "| --- | --- | --- |", *_causes(results)]
    _PAGE.write_text(_PAGE.read_text().partition(_MARK)[0] + "\n".join([_MARK, "", *lines, ""]))
    return totals


def _cell(result: dict[str, Any] | None) -> str:
    if result is None or result["status"] != "pass":
        return _WORDS[result["status"] if result else "untried"]
    return ", ".join(f"{precision} {kl:.0e}" for precision, kl in result["kl"].items())


def _causes(results: dict[str, dict[str, Any]]) -> list[str]:
    shared = defaultdict(list)
    for name, outcomes in results.items():
        causes = {kind: outcomes[kind]["cause"] for kind in _PACKAGES if "cause" in outcomes.get(kind, {})}
        for cause in dict.fromkeys(causes.values()):
            kinds = [_PACKAGES[kind] for kind in causes if causes[kind] == cause]
            shared["both" if len(kinds) > 1 else kinds[0], cause.replace("|", "\\|")].append(f"`{name}`")
    return [
        f"| {', '.join(names)} | {kind} | {cause[0].upper()}{cause[1:]} |" for (kind, cause), names in shared.items()
    ]
