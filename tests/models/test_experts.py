"""Mixtures of experts: what a call gathers, and how the gate judges a router."""

import numpy as np
import pytest
import torch

import convert_cli
from convert_cli.device.expert_work import expert_costs
from convert_cli.package.bundle import Bundle
from convert_cli.package.reader import Package
from convert_cli.parity import routing
from convert_cli.simulator import gathered_matmul, weights
from convert_cli.simulator.simulator import Simulator
from convert_cli.tasks import stateful
from tests import tiny as checkpoints

EXPERTS, CHOSEN, CONTEXT = 16, 2, 200
SHAPE = {"num_hidden_layers": 1, "num_local_experts": EXPERTS}
# Both of an expert's matrices, in fp32.
EXPERT_BYTES = 3 * 64 * 96 * 4


@pytest.fixture(scope="module")
def package(tiny, tmp_path_factory):
    output = tmp_path_factory.mktemp("experts") / "a.mlpackage"
    done = convert_cli.convert(tiny("mixtral", **SHAPE), output=output, context=CONTEXT, precision="fp32", verify=False)
    return Package.open(done.path)


@pytest.mark.parametrize("count", [1, 8, 9, CONTEXT])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_any_count_and_any_spread_of_tokens(count, is_skewed, package):
    """One token, repeated, sends every row to the same two experts."""
    ids = [7] * count if is_skewed else list(range(3, 3 + count))
    actual = Simulator(package).start().predict(stateful.feed("apple", ids, 0))["logits"]
    with torch.no_grad():
        expected = checkpoints.build("mixtral", **SHAPE)(torch.tensor([ids])).logits
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_the_stated_cost_is_what_a_call_gathers(package, monkeypatch):
    taken, take = [], weights.Weight.take

    def counting(self, indices):
        result = take(self, indices)
        taken.append(result.nbytes if len(self.shape) == 3 else 0)
        return result

    step, prompt = expert_costs(package)
    # The program's own gathers are counted, which the simulator would otherwise spare itself.
    monkeypatch.setattr(gathered_matmul, "fused", lambda ops, kept: ops)
    for kind in (weights.Weight, weights.Resident):
        monkeypatch.setattr(kind, "take", counting)
    for cost in (step, prompt):
        taken.clear()
        Simulator(package).start().predict(stateful.feed("apple", range(3, 3 + cost.tokens), 0))
        assert (sum(taken), max(taken)) == (cost.gathered_bytes, cost.peak_bytes)
    assert (step.tokens, step.gathered_bytes, step.work) == (1, CHOSEN * EXPERT_BYTES, 1)
    assert (prompt.tokens, prompt.stored_bytes) == (CONTEXT, EXPERTS * EXPERT_BYTES)
    assert prompt.gathered_bytes < 2 * prompt.stored_bytes and 1 < prompt.work < 2


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Pairs of unlike experts have all but equal scores, and a token takes one, so fp16 often takes the other."""
    folder, model = tmp_path_factory.mktemp("tied"), checkpoints.build("mixtral", **SHAPE, num_experts_per_tok=1)
    router = model.model.layers[0].mlp.gate.weight.data
    router[1::2] = router[::2] + torch.randn(EXPERTS // 2, 64) * 1e-5
    return checkpoints.save(model, folder / "model")


def test_a_near_tie_passes_only_because_the_reference_follows_it(tied, tmp_path, monkeypatch):
    done = convert_cli.convert(tied, output=tmp_path / "a.mlpackage", context=24)
    assert done.passed and done.report.variants[0].mean_kl < 1e-4
    assert Bundle.open(done.path).metadata.routers == ("model.layers.0.mlp.gate",)
    monkeypatch.setattr(routing.RouterWatch, "followed", lambda self, reference, tie_margin: reference)
    assert convert_cli.verify(done.path).variants[0].mean_kl > 0.01


def test_a_wrong_choice_is_not_followed(tied, tmp_path, monkeypatch):
    """The package's router is off by a tenth of its scores, and the rest of it is right."""
    from convert_cli.export import pipeline

    export = pipeline.export

    def with_a_bent_router(step, *arguments):
        gate = step.model.model.layers[0].mlp.gate
        gate.weight = torch.nn.Parameter(gate.weight * torch.linspace(0.9, 1.1, 64), requires_grad=False)
        return export(step, *arguments)

    monkeypatch.setattr(pipeline, "export", with_a_bent_router)
    done = convert_cli.convert(tied, output=tmp_path / "a.mlpackage", length=48)
    assert not done.passed and done.report.variants[0].first_diverging_layer == 0


def test_the_cost_of_experts_that_follow_a_scan(tiny, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    layers = checkpoints.HYBRIDS["qwen3_5_text"] | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    }
    folder = tiny("qwen3_5_moe_text", **layers | sizes | {"shared_expert_intermediate_size": 32})
    done = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", context=40, verify=False)
    one, many = expert_costs(Package.open(done.path))
    assert (one.tokens, many.tokens, 2 * one.gathered_bytes) == (1, 40, one.stored_bytes)
