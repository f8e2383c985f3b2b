"""Reads a model's config, and refuses a model that cannot be converted before its weights are fetched."""

import inspect
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import configuration_auto, modeling_auto

from convert_cli.errors import InputError
from convert_cli.source import quantised
from convert_cli.source.checkpoint import read_json
from convert_cli.source.location import Location

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# A model with one of these heads is loaded with it. A task then recognises the model, or `require_no_head` refuses it.
_TEXT_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
_CONVERTIBLE = "Causal language models, embedding models, rerankers and text classifiers can be converted."
CAUSAL = "AutoModelForCausalLM"
# As embedding models, these encoder-decoders are their encoder alone.
WITH_OWN_ENCODER = ("t5", "mt5", "umt5")


def read(location: Location, trust_remote_code: bool, loader: str | None = None) -> tuple[Any, quantised.Scheme | None]:
    """The config of the unquantised model, and how the stored weights are quantised.

    `loader` names the class of transformers that loads the model, if other files than the config decide that.
    """
    path = location.folder / "config.json"
    if not path.is_file():
        if any(location.folder.glob("*.gguf")) or location.name.lower().endswith("gguf"):
            raise quantised.Quantised(f"{location} is a GGUF model.")
        raise InputError(f"{location} has no config.json.", _where_else(location))
    raw = read_json(path)
    scheme = quantised.scheme(raw, str(location))

    kind = raw.get("model_type")
    loader = loader or auto_class(raw.get("architectures"))
    brings_code, is_known = loader in raw.get("auto_map", {}), kind in configuration_auto.CONFIG_MAPPING_NAMES
    # An embedding model's own code often takes the causal mask off a type that transformers knows.
    if brings_code and not trust_remote_code and not (is_known and loader == CAUSAL):
        raise InputError(
            f"{location} needs the Python code in its repository.", "Read that code, then pass --trust-remote-code."
        )
    if not is_known and not brings_code:
        raise InputError(f"transformers does not know the model type {kind!r} of {location}.")
    try:
        config = AutoConfig.from_pretrained(location.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(f"transformers rejects the config of {location}: {error}") from error

    if loader == CAUSAL:
        _check_decoder(config, location, brings_code and trust_remote_code)
    elif config.is_encoder_decoder and not (loader == "AutoModel" and kind in WITH_OWN_ENCODER):
        raise InputError(f"{location} is an encoder-decoder ({kind}).", _CONVERTIBLE)
    _forget_hardware(config)
    return config, scheme


def auto_class(architectures: Any) -> str:
    """The class of transformers that loads a model with the head that it was saved with."""
    saved = [str(name) for name in architectures] if isinstance(architectures, list) else []
    return next((f"AutoModel{head}" for head in _TEXT_HEADS for name in saved if name.endswith(head)), CAUSAL)


def require_no_head(config: Any, location: Location) -> None:
    """Refuses a model with a head that is not a language model's."""
    if auto_class(config.architectures) != CAUSAL:
        raise InputError(f"{location} is a {config.architectures[0]}, which predicts no tokens.", _CONVERTIBLE)


def _check_decoder(config: Any, location: Location, has_own_code: bool) -> None:
    kind = config.model_type
    if str(kind).endswith("_assistant"):
        raise InputError(
            f"{location} is a draft model ({kind}), which runs only on another model's cache.", "Convert that model."
        )
    for head in (name for name in config.architectures or () if name.endswith("ForImageClassification")):
        raise InputError(f"{location} is a {head}, which predicts no tokens.", _CONVERTIBLE)
    if config.is_encoder_decoder:
        raise InputError(f"{location} is an encoder-decoder ({kind}).", _CONVERTIBLE)
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        raise InputError(
            f"{location} is an encoder ({kind}), saved bare or as a masked language model. It has no classifier, "
            "and no modules.json to say how its tokens are pooled into an embedding.",
            "Convert a model that was fine-tuned from it, with any adapter merged. If it is an embedding model "
            "already, save it with sentence-transformers and the pooling that it was trained with.",
        )
    is_known = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or is_only_a_wrapper(config)
    if not is_known and not has_own_code:
        raise InputError(f"{location} is not a causal language model ({kind}).", _CONVERTIBLE)
    if is_only_a_wrapper(config):
        _check_wrapper(config, location)


def is_only_a_wrapper(config: Any) -> bool:
    """Whether transformers lists the model among those that take images and text, and not among the causal ones."""
    return (
        config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        # With --trust-remote-code, the repository's own class of config comes with its own causal model.
        and (type(config).__module__.startswith("transformers.") or "AutoModelForCausalLM" not in config.auto_map)
    )


def _check_wrapper(config: Any, location: Location) -> None:
    """Some image-text models have no part that is an ordinary decoder."""
    kind, text = config.model_type, config.get_text_config()
    has_own_decoder = text.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[kind].endswith("Diffusion"):
        raise InputError(f"{location} is a diffusion model ({kind}), which predicts no next token.", _CONVERTIBLE)
    if not hasattr(text, "vocab_size") or (needs_images(config) and not has_own_decoder):
        raise InputError(f"{location} cannot run on text alone ({kind}).", _CONVERTIBLE)
    # PaliGemma is told where its prompt ends, and a package has no input for that.
    if getattr(text, "use_bidirectional_attention", None) is True:
        raise InputError(f"{location} reads its prompt in both directions ({kind}).", _CONVERTIBLE)


def needs_images(wrapper_config: Any) -> bool:
    """Whether the wrapper's own code takes no call without them, as BLIP-2's does."""
    model = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(wrapper_config), None)
    inputs = inspect.signature(model.forward).parameters if model else {}
    return "pixel_values" in inputs and inputs["pixel_values"].default is inspect.Parameter.empty


def _where_else(location: Location) -> str:
    folders = sorted(file.parent.name for file in location.folder.glob("*/*config.json"))
    if folders or (location.hub_id and not location.subfolder):
        return f"If the model is in a folder inside it, give --subfolder {folders[-1] if folders else 'DIR'}."
    return "Give a model saved by transformers' `save_pretrained`."


def _forget_hardware(config: Any) -> None:
    """Drops what asks for a GPU's kernels: FlashAttention, which computes the same, and quantised layers."""
    vars(config).pop("quantization_config", None)
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if isinstance(part, PreTrainedConfig):
            _forget_hardware(part)
    if config._attn_implementation not in (None, "eager", "sdpa"):
        config._attn_implementation = None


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
