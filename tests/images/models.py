"""Tiny models that see images, saved with their processors' settings as the published ones are."""

import copy
import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny

_TOWER = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
# The channels differ, so that a mix-up of them shows.
_NORMALISED = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
# With random weights, a Gemma whose head is its embedding repeats the last token whatever it has seen.
_UNTIED = {"tie_word_embeddings": False}
_QWEN = {
    "vision": {
        "hidden_size": 48, "intermediate_size": 48, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64,
        "num_position_embeddings": 25, "deepstack_visual_indexes": [0],
    },
    "tokens": {"image_token": "<|image_pad|>", "start": "<|vision_start|>", "end": "<|vision_end|>"},
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "images": _NORMALISED | {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 24 * 64}},
}  # fmt: skip
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN_TEXT = {"num_hidden_layers": 2, "rope_parameters": _MROPE}
_IDEFICS3 = {
    "text": tiny.DENSE["llama"] | {"model_type": "llama", "num_hidden_layers": 2},
    "vision": _TOWER | {"image_size": 16},
    "config": {"scale_factor": 2, "pad_token_id": 0},
    "tokens": {
        "image_token": "<image>", "around": "<fake_token_around_image>", "whole": "<global-img>",
        "end": "<end_of_utterance>", **{f"at{r}{c}": f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3)},
    },
    "marker": "<image>",
    "images": _NORMALISED | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
    "processor": {"image_seq_len": 4},
}  # fmt: skip

FAMILIES = {
    "gemma3": {
        "text": tiny.GEMMAS["gemma3_text"] | _TWO_LAYERS | _UNTIED,
        "vision": _TOWER | {"image_size": 32, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 16, **_UNTIED},
        "tokens": _GEMMA_TOKENS,
        "marker": "<boi>",
        "images": _NORMALISED | {"size": {"height": 32, "width": 32}},
        "processor": {"image_seq_length": 16},
    },
    "gemma4": {
        "text": tiny.GEMMAS["gemma4_text"] | _TWO_LAYERS | _UNTIED | {
            "use_bidirectional_attention": "vision", "num_kv_shared_layers": 0,
        },
        "config": _UNTIED,
        "vision": _TOWER | {
            "num_key_value_heads": 2, "head_dim": 24, "pooling_kernel_size": 2, "position_embedding_size": 160,
            "standardize": True, "use_clipped_linears": True,
        },
        "tokens": _GEMMA_TOKENS | {"boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<audio>"},
        "marker": "<soft>",
        "images": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    },
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen3_vl": _QWEN | {"text": tiny.DENSE["qwen3"] | _QWEN_TEXT},
    "qwen3_vl_moe": _QWEN | {"text": tiny.MIXTURES["qwen3_moe"] | _QWEN_TEXT | {"head_dim": 16}},
}  # fmt: skip

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def save(kind, folder, change=lambda model: None):
    family, core = copy.deepcopy(FAMILIES[kind]), tiny.tokenizer()
    tokenizer = type(core)(
        tokenizer_object=core.backend_tokenizer, extra_special_tokens=family["tokens"], **core.special_tokens_map
    )
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", family["marker"])
    config = AutoConfig.for_model(
        kind, text_config=family["text"], vision_config=family["vision"], **family.get("config", {})
    )
    config.image_token_id = tokenizer.image_token_id
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in tiny.randomise(model).parameters():
            if parameter.dim() > 3:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        # Gemma 4's tower has limits on its values, and a standardisation of its result.
        limits = {"put_min": -2.5, "put_max": 2.5, "std_scale": 0.5, "std_bias": 1.0}
        for name, buffer in model.named_buffers():
            for value in (value for ending, value in limits.items() if name.endswith(ending)):
                buffer.fill_(value)
        change(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(family["images"]))
    (folder / "processor_config.json").write_text(json.dumps(family.get("processor", {})))
    return folder
