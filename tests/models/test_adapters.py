"""A merged adapter, against the base model with the low-rank branches run beside its layers."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import convert_cli
from convert_cli.errors import InputError
from convert_cli.package.reader import Package
from convert_cli.runtime import callers
from convert_cli.runtime.simulator import Simulator
from convert_cli.source.deferred import Deferred, whole
from convert_cli.source.model import Source

IDS = torch.arange(3, 19)[None]
RANK = 4


def save(folder, base, tensors, **settings):
    folder.mkdir(exist_ok=True)
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": RANK, "lora_alpha": 6, "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    return str(folder)


def branch(model, path, scale):
    """Hooks a random branch onto a module, and returns its tensors as PEFT names them."""
    module = model.get_submodule(path)
    is_table = isinstance(module, torch.nn.Embedding)
    inputs, outputs = module.weight.shape[::-1] if isinstance(module, torch.nn.Linear) else module.weight.shape
    down, up = torch.randn(RANK, inputs) / 8, torch.randn(outputs, RANK) / 4
    module.register_forward_hook(lambda _, x, y: y + (down.T[x[0]] if is_table else x[0] @ down.T) @ up.T * scale)
    names = ("embedding_A", "embedding_B") if is_table else ("A.weight", "B.weight")
    return {f"{path}.lora_{name}": factor for name, factor in zip(names, (down, up), strict=True)}


def adapted(base, scales):
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    return model, {name: x for path, scale in scales.items() for name, x in branch(model, path, scale).items()}


def assert_same(folder, model):
    merged = Source.open(folder).load()
    assert all(isinstance(parameter, Deferred) for parameter in merged.parameters())
    torch.testing.assert_close(whole(merged(IDS).logits), model(IDS).logits, atol=1e-4, rtol=0)


QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.2.mlp.down_proj"


@pytest.mark.parametrize(
    ("kind", "scales", "settings"),
    [
        ("llama", {QUERY: 3.0, "model.embed_tokens": 3.0}, {"use_rslora": True}),
        ("llama", {QUERY: 1.5, DOWN: 0.5}, {"alpha_pattern": {"down_proj": 2}}),
        # The projection is square and keeps its inputs first, and the head is tied to the embedding.
        ("gpt2", {"transformer.h.1.attn.c_proj": 1.5, "transformer.h.1.mlp.c_fc": 1.5, "lm_head": 1.5}, {}),
    ],
)
def test_products_are_merged(kind, scales, settings, tiny, tmp_path):
    model, tensors = adapted(tiny(kind), scales)
    assert_same(save(tmp_path, tiny(kind), tensors, **settings), model)


def test_whole_modules_and_biases_replace_the_bases(tiny, tmp_path):
    model, tensors = adapted(tiny("qwen2"), {QUERY: 1.5})
    tensors |= {"lm_head.weight": model.lm_head.weight.mul_(-1)}
    tensors |= {f"{QUERY}.base_layer.bias": model.get_submodule(QUERY).bias.add_(1)}
    assert_same(save(tmp_path, tiny("qwen2"), tensors, modules_to_save=["lm_head"], bias="lora_only"), model)


def test_an_adapter_of_the_decoder_fits_its_wrapper(tiny, tmp_path):
    model, tensors = adapted(tiny("gemma3"), {"model.language_model.layers.0.self_attn.v_proj": 1.5})
    assert_same(
        save(tmp_path, tiny("gemma3"), {k.replace("language_model.", ""): v for k, v in tensors.items()}), model
    )


def test_an_expert_is_merged_before_transformers_fuses_it(tiny, tmp_path):
    model, _ = adapted(tiny("mixtral"), {})
    down, up = torch.randn(RANK, 96) / 8, torch.randn(64, RANK)
    model.model.layers[1].mlp.experts.down_proj[2] += 1.5 * up @ down
    path = "model.layers.1.block_sparse_moe.experts.2.w2"
    assert_same(save(tmp_path, tiny("mixtral"), {f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}), model)


def test_the_package_holds_the_adapter_and_knows_it_from_its_base(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "base")
    model, tensors = adapted(tiny("llama"), {QUERY: 1.5, DOWN: 1.5})
    folder = save(tmp_path / "tuned", "../base", tensors)
    done = convert_cli.convert(folder, output=tmp_path / "out.mlpackage", length=16, precision="fp32")
    logits = Simulator(Package.open(done.path)).start().predict(callers.fixed(IDS[0].tolist(), [1] * 16))["logits"]
    torch.testing.assert_close(torch.from_numpy(logits), model(IDS).logits, atol=1e-4, rtol=0)
    assert done.passed and convert_cli.verify(done.path).verdict == "pass"
    with pytest.raises(InputError, match="another model"):
        convert_cli.verify(done.path, model=tmp_path / "base")


FACTORS = {f"{QUERY}.lora_A.weight": torch.ones(RANK, 64), f"{QUERY}.lora_B.weight": torch.ones(64, RANK)}


@pytest.mark.parametrize(
    ("settings", "tensors", "named"),
    [
        ({"peft_type": "IA3"}, FACTORS, "IA3"),
        ({"use_dora": True}, FACTORS, "use_dora"),
        ({"init_lora_weights": "pissa"}, FACTORS, "pissa"),
        ({"alora_invocation_tokens": [5]}, FACTORS, "alora_invocation_tokens"),
        ({"base_model_name_or_path": None}, FACTORS, "names no base"),
        ({}, FACTORS | {f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector"),
        ({}, {f"{QUERY}.lora_A.weight": torch.ones(RANK, 64)}, "lacks a factor"),
        ({}, FACTORS | {f"{QUERY}.lora_B.weight": torch.ones(1, RANK)}, r"shape \[1, 64\]"),
        ({}, FACTORS | {"lm_head.weight": torch.ones(321, 64)}, "tokens were added"),
        ({}, {name.replace(".0.", ".9."): x for name, x in FACTORS.items()}, "layers.9"),
    ],
)
def test_what_is_not_merged_is_refused_by_name(settings, tensors, named, tiny, tmp_path):
    with pytest.raises(InputError, match=named):
        Source.open(save(tmp_path, tiny("llama"), tensors, **settings)).load()
