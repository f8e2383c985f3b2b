"""Packages that `ct.convert` made, with each of the interfaces that other tools give them."""

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from torch.nn import functional
from transformers import AutoModelForCausalLM

import convert_cli
from convert_cli.errors import InputError
from convert_cli.simulator.simulator import Simulator
from tests import tiny as checkpoints

CONTEXT, WIDTH = 24, 32
OPT = {"hidden_size": WIDTH, "word_embed_proj_dim": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
TOKENS = ct.RangeDim(1, CONTEXT, default=1)


class Decoder(torch.nn.Module):
    """One layer of OPT, written out by hand as such recipes do."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.opt, self.scale = checkpoints.build("opt", **OPT), scale

    def logits(self, ids, positions, mask, cached=lambda keys, values: (keys, values)):
        decoder = self.opt.model.decoder
        layer, attention = decoder.layers[0], decoder.layers[0].self_attn
        x = decoder.embed_tokens(ids) + functional.embedding(positions + 2, decoder.embed_positions.weight)
        normed = layer.self_attn_layer_norm(x)[:, None]
        keys, values = cached(attention.k_proj(normed), attention.v_proj(normed))
        mixed = functional.scaled_dot_product_attention(attention.q_proj(normed) * self.scale, keys, values, mask)
        x = x + attention.out_proj(mixed[:, 0])
        return self.opt.lm_head(decoder.final_layer_norm(x + layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu())))


class Probabilities(Decoder):
    def forward(self, ids):
        positions = torch.ones_like(ids).cumsum(1) - 1
        mask = (positions[:, None, :] > positions[:, :, None]).float()[:, None] * -1e4
        return self.logits(ids, positions, mask).softmax(-1)


class Stateful(Decoder):
    def __init__(self, scale=1.0):
        super().__init__(scale)
        self.register_buffer("keyCache", torch.zeros(1, 1, 1, CONTEXT, WIDTH))
        self.register_buffer("valueCache", torch.zeros(1, 1, 1, CONTEXT, WIDTH))

    def forward(self, ids, mask):
        end = mask.shape[-1]
        begin = end - ids.shape[-1]

        def cached(keys, values):
            self.keyCache[0, :, :, begin:end, :], self.valueCache[0, :, :, begin:end, :] = keys, values
            return self.keyCache[0, :, :, :end, :], self.valueCache[0, :, :, :end, :]

        return self.logits(ids, torch.arange(begin, end)[None], mask, cached)


def convert(program, path, **options):
    ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True, **options).save(path)
    return path


def stateful(path, scale=1.0):
    traced = torch.jit.trace(Stateful(scale).eval(), (torch.zeros(1, 2).int(), torch.zeros(1, 1, 2, 5)))
    cache = ct.TensorType(shape=(1, 1, 1, CONTEXT, WIDTH), dtype=np.float16)
    inputs = [
        ct.TensorType("inputIds", (1, TOKENS), np.int32),
        ct.TensorType("causalMask", (1, 1, TOKENS, ct.RangeDim(1, CONTEXT, default=1)), np.float16),
    ]
    states = [ct.StateType(cache, name) for name in ("keyCache", "valueCache")]
    return convert(traced, path, inputs=inputs, outputs=[ct.TensorType("logits", dtype=np.float16)], states=states)


def test_apples_stateful_recipe(tiny, tmp_path, torchscript):
    report = convert_cli.verify(stateful(tmp_path / "a.mlpackage"), model=tiny("opt", **OPT))
    assert report.verdict == "pass" and "do not apply" in report.notes[0] and "Apple's recipe" in report.notes[1]
    assert {probe.name: probe.positions[-1].index for probe in report.variants[0].probes}["Apple: full context"] == 23
    assert convert_cli.verify(stateful(tmp_path / "b.mlpackage", 1.3), model=tiny("opt", **OPT)).verdict == "fail"
    with pytest.raises(InputError, match="Give --model"):
        convert_cli.verify(tmp_path / "a.mlpackage")


def test_a_flexible_package_that_gives_probabilities_and_takes_no_mask(tiny, tmp_path, monkeypatch, torchscript):
    traced = torch.jit.trace(Probabilities().eval(), torch.zeros(1, 5).int())
    inputs, outputs = [ct.TensorType("input_ids", (1, TOKENS), np.int32)], [ct.TensorType("token_scores")]
    package = convert(traced, tmp_path / "a.mlpackage", inputs=inputs, outputs=outputs)
    report = convert_cli.verify(package, model=tiny("opt", **OPT))
    assert report.verdict == "pass" and "left padding was not tried" in report.notes[1]
    assert convert_cli.verify(package, model=tiny("opt", seed=1, **OPT)).verdict == "fail"

    # Core ML is driven call by call, and gives the output under its own name.
    monkeypatch.setattr(
        "convert_cli.runtime.driver.open_bundle", lambda bundle, _: Simulator(type(bundle.whole).open(package))
    )
    monkeypatch.setattr(Simulator, "name", "coreml")
    (variant,) = convert_cli.verify(package, model=tiny("opt", **OPT)).variants
    assert variant.mean_kl == pytest.approx(report.variants[0].mean_kl, rel=0.5)


def test_an_interface_that_is_not_known_is_named(tiny, tmp_path, torchscript):
    traced = torch.jit.trace(torch.nn.Linear(4, 4).eval(), torch.zeros(1, 3, 4))
    package = convert(traced, tmp_path / "a.mlpackage", inputs=[ct.TensorType("hidden", (1, 3, 4))])
    with pytest.raises(InputError, match=r"it takes hidden \[1, 3, 4\]"):
        convert_cli.verify(package, model=tiny("opt", **OPT))


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def test_the_stock_recipes_fp16_graph_fails(tmp_path, monkeypatch):
    """Its norms overflow on a stream that is a tenth as large as SmolLM2's."""
    model = checkpoints.build("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.down_proj.weight.data *= 1000
    folder = checkpoints.save(model, tmp_path / "model")
    step = Logits(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"))
    with torch.no_grad():
        program = torch.export.export(step, (torch.zeros(1, 16).int(), torch.ones(1, 16).int())).run_decompositions()
    monkeypatch.setitem(
        _TORCH_OPS_REGISTRY.name_to_func_mapping,
        "alias",
        lambda context, node: context.add(context[node.inputs[0]], node.name),
    )
    (variant,) = convert_cli.verify(convert(program, tmp_path / "stock.mlpackage"), model=folder).variants
    assert variant.verdict == "fail" and variant.mean_kl > 0.1
    assert variant.first_bad_op.kind == "overflow"
