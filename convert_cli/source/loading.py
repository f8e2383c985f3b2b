"""Has transformers build a model around deferred weights, and refuses one that the weights do not fill exactly."""

import math
import re
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from convert_cli.errors import InputError
from convert_cli.source import configuration, deferred
from convert_cli.source.quantised import Quantised

_LORA_FACTOR = re.compile(r"\.lora_(embedding_)?[ABab]\b")
_POOLER = re.compile(r"pooler\.")
_OF_THE_DECODER = re.compile(r"(model\.)?(language_model|text_model|lm_head)\.")


def skeleton(config: Any, trust_remote_code: bool, label: str, loader: str = configuration.CAUSAL) -> Any:
    """The model without values. `loader` names the class of transformers that builds it."""
    is_wrapper, text = configuration.is_only_a_wrapper(config), config.get_text_config()
    auto = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    try:
        with torch.device("meta"):
            if loader != configuration.CAUSAL:
                is_encoder = loader == "AutoModel" and config.model_type in configuration.WITH_OWN_ENCODER
                auto = getattr(transformers, "AutoModelForTextEncoding" if is_encoder else loader)
                return auto.from_config(config, trust_remote_code=trust_remote_code)
            try:
                if not (is_wrapper and configuration.needs_images(config)):
                    return auto.from_config(config, trust_remote_code=trust_remote_code)
            except ImportError:
                # A tower needs a library that is not installed, as Gemma 3n's needs timm. The decoder does not.
                if text is config:
                    raise
            return AutoModelForCausalLM.from_config(text, trust_remote_code=trust_remote_code)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(f"transformers cannot build {label}. {type(error).__name__}: {reason}") from error


def first_position(model: Any) -> int:
    """RoBERTa and MPNet number a text's positions from just after the padding token's id."""
    tables = (module for name, module in model.named_modules() if name.endswith("embeddings.position_embeddings"))
    return next((at + 1 for table in tables if (at := getattr(table, "padding_idx", None)) is not None), 0)


def placeholder(shape: Any) -> torch.Tensor:
    """Stands for values that must never be used. Its NaNs would be refused if they reached a package."""
    return deferred.Deferred(deferred.RowWise(_nans, (shape[-1] if shape else 1,)), shape, torch.float32)


def _nans(index: torch.Tensor, width: int) -> torch.Tensor:
    return torch.full((len(index), width), math.nan)


def with_placeholder_towers(weights: dict[str, torch.Tensor], like: Any, always: bool) -> dict[str, torch.Tensor]:
    """A wrapper may be saved without its towers, which text never reaches. With `always`, saved ones are ignored."""
    own, decoder = like.state_dict(), {name: x for name, x in weights.items() if _OF_THE_DECODER.match(name)}
    is_wrapper = like.config.get_text_config() is not like.config and any(
        ".language_model." in n or ".text_model." in n for n in own
    )
    if not is_wrapper or not decoder or (len(decoder) < len(weights) and not always):
        return weights
    return {name: placeholder(x.shape) for name, x in own.items() if not _OF_THE_DECODER.match(name)} | decoder


def load(like: Any, weights: dict[str, torch.Tensor], implementations: dict[str, str], label: str) -> Any:
    """`like` is the skeleton."""
    model, found = type(like).from_pretrained(
        None,
        config=like.config,
        state_dict=dict(weights),
        dtype=torch.float32,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **implementations,
    )
    _check(model, found, label)
    for name, _ in model.named_parameters():
        if name in weights and not weights[name].is_floating_point():
            raise Quantised(f"{label} is already quantised: {name} holds integers.")
    return model


def _check(model: Any, found: dict[str, Any], label: str) -> None:
    """transformers fills a missing or misshapen weight at random, and the gate would then agree with the package."""
    # An embedding model is often saved without BERT's own pooler, whose result it never uses.
    missing = sorted(name for name in found["missing_keys"] if model.base_model is not model or not _POOLER.match(name))
    unused = sorted(found["unexpected_keys"])
    mend = "Check that config.json and the weights belong together."
    if factor := next(filter(_LORA_FACTOR.search, unused), None):
        raise InputError(
            f"{label} holds a LoRA adapter that was never merged ({factor}), and not its scale.",
            "Save the adapter with PEFT's `save_pretrained`, or the model after `merge_and_unload`.",
        )
    if mismatched := sorted(found["mismatched_keys"]):
        name, stored, expected = mismatched[0]
        if stored[1:] == expected[1:] and expected[0] == getattr(model.config.get_text_config(), "vocab_size", None):
            mend = f"If tokens were added or removed, set vocab_size to {stored[0]} in config.json."
        raise InputError(f"{name} in {label} has shape {list(stored)}, not {list(expected)}.", mend)
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        if renamed := next((name for name in unused if name.endswith(f".{missing[0]}")), None):
            mend = f"It has {renamed}: take {renamed.removesuffix(missing[0])!r} off the names of its tensors."
        elif missing == ["lm_head.weight"]:
            mend = "If the head is tied to the embedding, set tie_word_embeddings to true in config.json."
        raise InputError(f"{label} lacks the weight {missing[0]}{more}.", mend)
    if dropped := _dropped(unused, model):
        raise InputError(f"{label} has the weight {dropped[0]}, which its config leaves unused.", mend)


def _dropped(unused: list[str], model: Any) -> list[str]:
    """Of the tensors that transformers ignores, those of a kind of module that the model has: more layers, or biases.

    The rest are towers, stored masks and the like. Layers that draft further tokens follow the real ones, and may go.
    """
    drafts = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)

    def kind(path: str) -> str:
        return path if drafts else re.sub(r"\.\d+(?=\.|$)", ".N", path)

    owners = {kind(name.rpartition(".")[0]) for name, _ in model.named_parameters()}
    parts = ((name, *name.rpartition(".")[::2]) for name in unused)
    return [name for name, owner, last in parts if last in ("weight", "bias") and kind(owner) in owners]
