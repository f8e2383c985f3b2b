"""Tiny checkpoints of real architectures, with seeded random weights and a tokenizer of bytes.

At transformers' default initialisation a dropped mask, bias or gain barely moves the logits, so matrices are scaled
until attention is far from uniform, and vectors are moved off 0 and 1. A sliding window is 8 tokens.
"""

import copy
import re

import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TOKENS = {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZE = TOKENS | {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 4096}
_DENSE = _SIZE | {"intermediate_size": 96, "num_key_value_heads": 2}
_HEADED = _DENSE | {"head_dim": 16}
_WINDOWED = _HEADED | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA3 = _WINDOWED | {"query_pre_attn_scalar": 16}
_PER_LAYER = _WINDOWED | {
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 2,
}
_GEMMA4 = _PER_LAYER | {"global_head_dim": 32, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_ROUTED = {"num_experts_per_tok": 2}

GEMMAS = {
    "gemma": _HEADED,
    "gemma2": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "text_config": _GEMMA3,
        "vision_config": _VISION | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "gemma3n_text": _PER_LAYER | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4,
    "gemma4": {"text_config": _GEMMA4, "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8}},
}
DENSE = {
    **dict.fromkeys(("llama", "qwen2", "phi", "phi3", "smollm3", "olmo2"), _DENSE),
    **dict.fromkeys(("gpt2", "bloom", "falcon"), _SIZE),
    "mistral": _DENSE | {"sliding_window": 8},
    "qwen3": _HEADED,
    "granite": _DENSE | {"embedding_multiplier": 4.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "gpt_neox": _SIZE | {"intermediate_size": 96},
    "opt": _SIZE | {"ffn_dim": 96, "word_embed_proj_dim": 64},
}
MIXTURES = {
    "mixtral": _DENSE | _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _DENSE | _ROUTED | {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": _WINDOWED | _ROUTED | {"num_local_experts": 4},
    "deepseek_v3": _DENSE | _ROUTED | {
        "num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 32,
        "first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}  # fmt: skip
HYBRIDS = {
    "lfm2": _DENSE | {"layer_types": ["conv", "full_attention"] * 2},
    "qwen3_5_text": _HEADED | {
        "layer_types": ["linear_attention", "full_attention"] * 2, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    },
    "mamba2": TOKENS | {
        "hidden_size": 64, "num_hidden_layers": 4, "num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16,
        "chunk_size": 8,
    },
}  # fmt: skip
ARCHITECTURES = GEMMAS | DENSE | MIXTURES | HYBRIDS


def tokenizer():
    vocabulary = ["<pad>", "<bos>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>")


@torch.no_grad()
def randomise(model):
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter += torch.randn_like(parameter) / 10
    return model


def config(kind, **changes):
    return AutoConfig.for_model(kind, **copy.deepcopy(ARCHITECTURES.get(kind, _DENSE) | changes))


def from_config(config, seed=0):
    torch.manual_seed(seed)
    return randomise(AutoModelForCausalLM.from_config(config)).eval()


def build(kind, seed=0, **changes):
    return from_config(config(kind, **changes), seed)


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def save_in_wrapper(decoder, wrapper_config, folder):
    """As a multimodal checkpoint whose towers are left out."""
    save(decoder, folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    renamed = {re.sub(r"^model\.", "model.language_model.", name): x.clone() for name, x in weights.items()}
    safetensors.torch.save_file(renamed, folder / "model.safetensors")
    wrapper_config.save_pretrained(folder)
