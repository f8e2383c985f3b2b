"""Faults that only particular probes can see, and the advice that each gets."""

import numpy as np
import pytest
import torch

import convert_cli
from convert_cli import tasks
from convert_cli.parity import advice, probe_tokens, suite
from convert_cli.parity.diagnosis import Diagnosis
from convert_cli.parity.record import BadOp
from convert_cli.settings import Settings
from convert_cli.source.model import Source
from tests import tiny as checkpoints
from tests.parity.damage import Copy

NO_SYSTEM = (
    "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}<bos>{{ m.content }}<eos>{% endfor %}<bos>"
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = checkpoints.save(checkpoints.build("llama", num_hidden_layers=1), tmp_path_factory.mktemp("chat") / "a")
    tokenizer = checkpoints.tokenizer()
    tokenizer.chat_template = NO_SYSTEM
    tokenizer.add_tokens([f"<unused{number}>" for number in range(100)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_fault_that_only_a_special_token_excites(chat_model, tmp_path):
    done = convert_cli.convert(chat_model, output=tmp_path / "a.mlpackage", context=64, verify=False)
    package = Copy(done.path, tmp_path / "damaged")
    package.stored("embed_tokens").reshape(320, 64)[1] = np.inf
    (variant,) = convert_cli.verify(package.save(), model=chat_model).variants
    assert {failure.probe for failure in variant.failures} == {"special tokens", "chat 1", "chat 2", "chat 3"}
    assert variant.first_diverging_layer == 0 and variant.layers[0].error == np.inf


def test_special_tokens_are_those_in_use_and_a_sample_of_the_rest_that_the_model_has(chat_model):
    special = [
        token for token in probe_tokens.special_tokens(Source.open(str(chat_model)), 256) if not 3 <= token < 259
    ]
    assert special[:2] == [2, 1] and 8 < len(special) <= 16 and 300 < max(special) < 320


def test_a_recurrent_state_that_drifts_only_token_by_token(tmp_path):
    model = checkpoints.build("mamba2", num_hidden_layers=1)
    with torch.no_grad():
        # A state that forgets this slowly keeps the rounding of every call.
        model.backbone.layers[0].mixer.A_log.fill_(-2)
        model.backbone.layers[0].mixer.dt_bias.fill_(-7)
        model.backbone.layers[0].mixer.D.zero_()
    folder = checkpoints.save(model, tmp_path / "model")
    done = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", context=512)
    kl = {probe.name: probe.mean_kl for probe in done.report.variants[0].probes}
    assert kl["long decode"] > 3 * kl["Swift: full context"]


def steps(settings, bad_op=None, failed=("line 1",), history="fresh"):
    return " ".join(advice.on_fault(Diagnosis(1, bad_op), failed, settings, "simulator", history))


def test_advice_fits_the_failure():
    stateful, fixed, overflow = Settings(context=8), Settings(length=8), BadOp("mul", "mul_1", None, "overflow")
    assert "again" not in steps(stateful) and "convert it again" in steps(stateful, history="stored")
    assert "--calibration" in steps(stateful, overflow) and "fp32" not in steps(stateful, overflow)
    assert "--precision fp32" in steps(fixed, overflow) and "fp32" not in steps(fixed)
    assert "states drift" in steps(stateful, failed=["long decode"])


def test_a_context_that_has_no_cache_is_not_filled(tiny):
    probes = suite.build(Source.open(str(tiny("mamba2", num_hidden_layers=1))), tasks.of(Settings(context=100_000)))
    assert max(len(probe.ids) for probe in probes) == 4096
