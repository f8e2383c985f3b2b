"""Writes the sweep's results into docs/models.md."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

_PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_MARK = "<!-- `make models` writes the rest of this page. -->"
_PACKAGES = {"fixed": "fixed-length", "stateful": "stateful", "coreai": "Core AI"}
_WORDS = {"refused": "refused", "fail": "fails the gate", "untried": "not tried", "crash": "crashes"}
# The type of each real checkpoint that the sweep runs.
REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "openai-community/gpt2": "gpt2",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
}
CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WRAPPERS = [name for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name not in CAUSAL]
# transformers can set these up as decoders, as the sweep does. Their published checkpoints are not, and are refused.
_ENCODERS = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    *("bert-generation", "musicgen", "musicgen_melody", "trocr"),
} - {"moss_transcribe_diarize", "reformer"}
_GROUPS = {
    "decoders": [name for name in CAUSAL if name not in _ENCODERS],
    "other image-text models": WRAPPERS,
    "encoders and encoder-decoders, set up as decoders": [name for name in CAUSAL if name in _ENCODERS],
}


def write(results: dict[str, dict[str, Any]]) -> str:
    """Returns the totals."""
    passing = " | ".join(f"pass {package}" for package in _PACKAGES.values())
    totals = [
        f"| types in transformers {transformers.__version__} | all | {passing} | not tried |",
        "| --- " * 6 + "|",
    ]
    for title, names in _GROUPS.items():
        statuses = [[results[name].get(kind, {}).get("status", "untried") for name in names] for kind in _PACKAGES]
        counts = [len(names), *(of_kind.count("pass") for of_kind in statuses), statuses[0].count("untried")]
        totals.append(f"| {title} | {' | '.join(map(str, counts))} |")
    lines = [*totals]
    for title, names in {"real checkpoints": list(REAL), **_GROUPS}.items():
        lines += [
            "",
            f"### {title.capitalize()}",
            "",
            f"| type | {' | '.join(_PACKAGES.values())} |",
            "| --- " * 4 + "|",
        ]
        for name in names:
            cells = " | ".join(_cell(results[name].get(kind)) for kind in _PACKAGES)
            lines.append(f"| {f'`{REAL[name]}`: {name}' if name in REAL else f'`{name}`'} | {cells} |")
    lines += ["", "### Causes", "", "| type | package | cause |", "| --- | --- | --- |", *_causes(results)]
    _PAGE.write_text(_PAGE.read_text().partition(_MARK)[0] + "\n".join([_MARK, "", *lines, ""]))
    return "\n".join(totals)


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
            shared["all" if len(kinds) == len(_PACKAGES) else ", ".join(kinds), cause.replace("|", "\\|")].append(
                f"`{name}`"
            )
    return [
        f"| {', '.join(names)} | {kind} | {cause[0].upper()}{cause[1:]} |" for (kind, cause), names in shared.items()
    ]
