"""One model type's checkpoint, and what becomes of it in each kind of package."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

import convert_cli
from conformance.models import shrink, table
from convert_cli.errors import Error
from convert_cli.source import configuration
from tests import tiny

# Past a window of 8 and a chunk of a scan, and no multiple of either.
TOKENS = 45
KINDS: dict[str, dict[str, Any]] = {
    "fixed": {"length": TOKENS, "runtime": "simulator"},
    "stateful": {"context": TOKENS, "runtime": "simulator"},
    # The runtime that a model of real size gets.
    "coreai": {"context": TOKENS, "target": "ios27", "runtime": "coreai-widened"},
}
# Earlier tokens must move the logits by this much KL, ten times the gate's limit, or a pass would prove little.
_LEAST_SENSITIVITY = 0.01


def first_line(error: BaseException) -> str:
    return " ".join(str(getattr(error, "cause", error)).split())[:300]


def save_checkpoint(kind: str, folder: Path) -> str | None:
    """Saves as much as it can, and returns why the checkpoint is no good for a pass. It may still earn a refusal."""
    try:
        config = shrink.config(kind)
        tiny.save(config, folder)
        try:
            model = wrapper(config) if kind in table.WRAPPERS else tiny.from_config(config)
        except ImportError:
            model = tiny.from_config(config.get_text_config())
        if model.config.model_type == config.model_type:
            tiny.save(model, folder)
        else:
            tiny.save_in_wrapper(model, config, folder)
        needs_images = kind in table.WRAPPERS and configuration.needs_images(config)
        moved = _sensitivity(model.language_model if needs_images else model)
    except Exception as error:
        return f"transformers cannot build and run a tiny one. {type(error).__name__}: {first_line(error)}"
    return None if moved >= _LEAST_SENSITIVITY else f"Earlier tokens move the tiny one's logits by a KL of {moved:.2g}."


def wrapper(config: Any) -> Any:
    torch.manual_seed(0)
    return tiny.randomise(AutoModelForImageTextToText.from_config(config)).eval()


@torch.no_grad()
def _sensitivity(model: Any) -> float:
    ids = torch.randint(3, 250, (2, 24), generator=torch.Generator().manual_seed(0))
    ids[1, -2:] = ids[0, -2:]
    first, second = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[:, -2:]
    return float((first.softmax(-1) * (first.log_softmax(-1) - second.log_softmax(-1))).sum(-1).mean())


def outcome(model: str | Path, package: str, precisions: list[str]) -> dict[str, Any]:
    """`status` is "pass", "fail" at the gate, or "refused". Any other error is ours, and is left to end the trial."""
    try:
        report = convert_cli.compare(model, variants=precisions, **KINDS[package])
    except Error as error:
        return {"status": "refused", "cause": first_line(error).replace(str(model), "the model")}
    kl = {variant.name: float(f"{variant.mean_kl:.2g}") for variant in report.variants}
    if failed := next((variant for variant in report.variants if variant.failures), None):
        failure = failed.failures[0]
        cause = f"In {failed.name}, {failure.probe}: {failure.reason}."
        if failed.name == "fp16" and outcome(model, package, ["fp32"])["status"] == "pass":
            cause += " In fp32 it passes."
        return {"status": "fail", "kl": kl, "cause": cause}
    return {"status": "pass", "kl": kl}
