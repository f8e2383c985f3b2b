"""Reads a model's config, and refuses a model that is not a plain decoder before its weights are fetched."""

from typing import Any

from transformers import AutoConfig
from transformers.models.auto import configuration_auto, modeling_auto

from convert_cli.errors import InputError
from convert_cli.source.checkpoint import read_json
from convert_cli.source.location import Location

USE_ORIGINAL = "Convert the unquantised transformers model that it was made from; --weights compresses it."
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_OTHER_HEADS = ("ForQuestionAnswering", "ForSequenceClassification", "ForTokenClassification")
_DECODERS_ONLY = "Only decoders (causal language models) can be converted."


def read(location: Location, trust_remote_code: bool) -> Any:
    path = location.folder / "config.json"
    if not path.is_file():
        if any(location.folder.glob("*.gguf")) or location.name.lower().endswith("gguf"):
            raise InputError(f"{location} is a GGUF model.", USE_ORIGINAL)
        raise InputError(f"{location} has no config.json.", "Give a model saved by transformers' `save_pretrained`.")
    raw = read_json(path)
    if "quantization" in raw:
        raise InputError(f"{location} is a quantised MLX model.", USE_ORIGINAL)
    if quantised := raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config"):
        raise InputError(f"{location} is already quantised ({quantised.get('quant_method', 'unnamed')}).", USE_ORIGINAL)

    kind = raw.get("model_type")
    brings_code = "AutoModelForCausalLM" in raw.get("auto_map", {})
    if kind not in configuration_auto.CONFIG_MAPPING_NAMES and not (brings_code and trust_remote_code):
        if brings_code:
            raise InputError(
                f"{location} needs the Python code in its repository.", "Read that code, then pass --trust-remote-code."
            )
        raise InputError(f"transformers does not know the model type {kind!r} of {location}.")
    try:
        config = AutoConfig.from_pretrained(location.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(f"transformers rejects the config of {location}: {error}") from error

    if str(kind).endswith("_assistant"):
        raise InputError(
            f"{location} is a draft model ({kind}), which runs only on another model's cache.", "Convert that model."
        )
    for head in (name for name in config.architectures or () if name.endswith(_OTHER_HEADS)):
        raise InputError(f"{location} is a {head}, which predicts no tokens.", _DECODERS_ONLY)
    if config.is_encoder_decoder:
        raise InputError(f"{location} is an encoder-decoder ({kind}).", _DECODERS_ONLY)
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        raise InputError(f"{location} is an encoder ({kind}).", _DECODERS_ONLY)
    if kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (brings_code and trust_remote_code):
        raise InputError(f"{location} is not a causal language model ({kind}).", _DECODERS_ONLY)
    return config


def position_limit(config: Any) -> int | None:
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def windows(config: Any) -> list[int]:
    """How far back each kind of sliding or chunked layer sees."""
    text = config.get_text_config()
    layers = text.per_layer_config if hasattr(text, "num_hidden_layers") else [text]
    sizes = {getattr(layer, name, None) for layer in layers for name in _WINDOWS}
    return sorted(size for size in sizes if isinstance(size, int) and size > 0)
