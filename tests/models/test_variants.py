"""Variants that real checkpoints use. Each must pass the gate, and must matter: without it the logits are others."""

import pytest
import torch
from transformers import LlamaModel

import convert_cli
from conformance.models import shrink
from convert_cli.errors import ConversionError
from tests import tiny as checkpoints

TOKENS = 40
ONE, PLAIN = {"num_hidden_layers": 1}, {"rope_type": "default", "rope_theta": 100.0}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
PAIR = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


def rope(**parameters):
    return {"rope_parameters": SCALED | parameters}, {"rope_parameters": PLAIN}


# A type, its size, the variant, and the same model without it.
VARIANTS = {
    "llama3": ("llama", ONE, *rope(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "yarn": ("llama", ONE, *rope(rope_type="yarn")),
    "longrope": ("llama", ONE, *rope(**LONG, original_max_position_embeddings=64)),
    "partial rotary": ("phi", ONE, *({"rope_parameters": PLAIN | {"partial_rotary_factor": x}} for x in (0.25, 1.0))),
    "alibi": ("falcon", ONE, {"alibi": True}, {"alibi": False}),
    "soft caps": (
        "gemma2",
        PAIR,
        {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "biases": ("llama", ONE, {"attention_bias": True, "mlp_bias": True}, {}),
}


@torch.no_grad()
def kl(model, other):
    ids = torch.arange(3, 3 + TOKENS)[None]
    p, q = (each(ids).logits.log_softmax(-1) for each in (model, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def passes(model, folder, **options):
    done = convert_cli.convert(checkpoints.save(model, folder / "model"), output=folder / "a.mlpackage", **options)
    return done.passed


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sweep
def test_a_variant(name, tmp_path):
    kind, size, variant, plain = VARIANTS[name]
    model, without = checkpoints.build(kind, **size | variant), checkpoints.build(kind, **size | plain)
    without.load_state_dict(model.state_dict(), strict=False)
    assert kl(model, without) > 2e-3
    assert passes(model, tmp_path, context=TOKENS)


def test_layers_that_differ_only_by_a_constant(tmp_path):
    model, without = (
        checkpoints.build("gpt2", num_hidden_layers=3, scale_attn_by_inverse_layer_idx=x) for x in (True, False)
    )
    for layer in (*model.transformer.h, *without.transformer.h):
        layer.attn.c_attn.weight.data *= 3
    assert kl(model, without) > 2e-3
    assert passes(model, tmp_path, context=TOKENS)


def test_attention_sinks_and_an_untied_head(tmp_path):
    model, without = (checkpoints.build("gpt_oss", **PAIR) for _ in range(2))
    for layer, other in zip(model.model.layers, without.model.layers, strict=True):
        layer.self_attn.sinks.data += 2
        other.self_attn.sinks.data -= 100
    assert kl(model, without) > 2e-3 and not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert passes(model, tmp_path, context=TOKENS)


@pytest.mark.parametrize("parameters", [LONG, {"rope_type": "dynamic"}], ids=["longrope", "dynamic"])
def test_frequencies_that_change_with_the_length(parameters, tmp_path):
    """Keys in a cache keep the frequencies that they were rotated with."""
    model = checkpoints.build("llama", **ONE, max_position_embeddings=64, rope_parameters=SCALED | parameters)
    assert passes(model, tmp_path, length=TOKENS)
    if parameters is LONG:
        with pytest.raises(ConversionError, match="--context 16"):
            passes(model, tmp_path, context=TOKENS)


def test_a_window_in_the_config_that_the_masks_ignore(tmp_path):
    assert passes(checkpoints.from_config(shrink.config("moshi")), tmp_path, context=TOKENS)


def test_a_constant_past_int32_is_refused(tiny, tmp_path, monkeypatch):
    forward = LlamaModel.forward

    def hashing(self, input_ids, **kwargs):
        return forward(self, input_ids=input_ids * torch.tensor([1 << 40]) % 7, **kwargs)

    monkeypatch.setattr(LlamaModel, "forward", hashing)
    with pytest.raises(ConversionError, match=f"{1 << 40}.*32 bits"):
        convert_cli.convert(tiny("llama", **ONE), output=tmp_path / "a.mlpackage", length=4, verify=False)
