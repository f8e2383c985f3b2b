"""Checkpoints with a published model's dimensions and seeded random bf16 weights, for measuring time and memory.

python -m benchmarks.shapes NAME FOLDER
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_GEMMA = {"vocab_size": 262144, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}
_SMOL = {
    "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9,
    "num_key_value_heads": 3, "tie_word_embeddings": True,
}  # fmt: skip
SHAPES = {
    **{f"{count}-layers": _SMOL | {"num_hidden_layers": count} for count in (12, 120)},
    "gemma3-1b": _GEMMA | {
        "model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26,
        "num_attention_heads": 4,
    },
    "gemma4-e2b": _GEMMA | {
        "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35,
        "num_attention_heads": 8, "num_kv_shared_layers": 20, "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    },
    "llama3-8b": {
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False,
        "max_position_embeddings": 8192,
    },
    "granite-moe-1b": {
        "model_type": "granitemoe", "vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32,
        "num_experts_per_tok": 8, "tie_word_embeddings": True,
    },
    "mixtral-3-layers": {"model_type": "mixtral", "vocab_size": 49152, "num_hidden_layers": 3},
}  # fmt: skip
_SHARD_ELEMENTS = 1 << 29


def write(name, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[name], dtype="bfloat16")
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in AutoModelForCausalLM.from_config(config).state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)

    # Gemma 3 stores each gain less one.
    gain, files, shard = float(config.model_type != "gemma3_text"), {}, {}
    for number, (key, shape) in enumerate(shapes.items(), 1):
        tensor = torch.empty(shape, dtype=torch.bfloat16)
        shard[key] = tensor.uniform_(-0.035, 0.035) if len(shape) > 1 else tensor.fill_(gain)
        if config.model_type == "gemma4_text" and key.endswith("q_norm.weight"):
            # Gemma 4 does not scale its scores. With a gain of 1, random attention amplifies any rounding.
            tensor /= len(tensor) ** 0.5
        if number == len(shapes) or sum(map(torch.numel, shard.values())) > _SHARD_ELEMENTS:
            files |= dict.fromkeys(shard, f"model-{number:05}.safetensors")
            safetensors.torch.save_file(shard, folder / files[key], {"format": "pt"})
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
