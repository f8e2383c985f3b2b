"""A rewritten graph computes what it did before, and the gate finds its way back from the rotated weights."""

import dataclasses

import pytest
import torch

import convert_cli
from convert_cli.compress import calibration, rotation
from convert_cli.compress.derivation import derivation
from convert_cli.compress.replay import Stage
from convert_cli.export import constants
from convert_cli.package.bundle import Bundle
from convert_cli.parity import quantised_reference
from convert_cli.progress import silent
from convert_cli.settings import Settings
from convert_cli.source import bases, deferred
from convert_cli.source.model import Source
from tests import tiny as checkpoints

ONE_LAYER = {"num_hidden_layers": 1}
TIED = {"vocab_size": 1024, "tie_word_embeddings": True, "intermediate_size": 128}


def exported(folder, **settings):
    return calibration.export(Source.open(str(folder)), Settings(length=8, **settings))


@torch.no_grad()
def logits(graph):
    ids, mask = graph.find_nodes(op="placeholder")
    given = {ids: [torch.arange(3, 300, 40)[None].int()], mask: [torch.ones(1, 8).int()]}
    stage = Stage(node for node in graph.nodes if node.op == "call_function")
    return stage.run(given, 1)[graph.output_node().all_input_nodes[0]][0]


def changed(graph):
    made = (derivation(constants.value(node)) for node in graph.find_nodes(op="get_attr"))
    return {one.path.split(".")[-2] for one in made if one.basis}


@pytest.mark.parametrize(
    ("kind", "changes", "is_rotated", "others"),
    [
        ("llama", ONE_LAYER | {"attention_bias": True, "mlp_bias": True}, True, None),
        ("granite", ONE_LAYER | TIED, True, None),
        ("gemma", ONE_LAYER | TIED, True, None),
        # A gain follows each branch.
        ("gemma3_text", ONE_LAYER | TIED | {"layer_types": ["full_attention"]}, False, {"embed_tokens", "down_proj"}),
        # A layer norm takes off the mean, which no rotation keeps.
        ("gpt2", ONE_LAYER | {"vocab_size": 1024}, False, {"wte"}),
        ("mixtral", ONE_LAYER, False, set()),
    ],
)
def test_the_logits_stay_the_same(kind, changes, is_rotated, others, tiny):
    graph = exported(tiny(kind, **changes), last_logits=kind == "granite")
    before = logits(graph)
    assert rotation.rewrite(graph, adds_products=True) == is_rotated
    assert (
        changed(graph) >= {"embed_tokens", "q_proj", "o_proj", "down_proj"} if is_rotated else changed(graph) == others
    )
    assert (logits(graph) - before).norm() < (
        0.03 if torch.cpu.get_capabilities().get("avx512_bf16") else 1e-5
    ) * before.norm()


@pytest.mark.parametrize("case", ["a grid", "a palette", "a gain of zero"])
@torch.no_grad()
def test_what_a_rotation_would_spoil_is_left_alone(case, tmp_path):
    model = checkpoints.build("llama", **ONE_LAYER)
    layer = model.model.layers[0]
    if case == "a gain of zero":
        layer.input_layernorm.weight[3] = 0
    else:
        steps = layer.mlp.up_proj.weight.mul_(32).round_().clamp_(-8, 7).div_(32)
        steps.sinh_().mul_(9).sinh_() if case == "a palette" else None
    graph = exported(checkpoints.save(model, tmp_path / "model"))
    assert not rotation.rewrite(graph, adds_products=True) and not changed(graph)


@pytest.mark.parametrize(("size", "expected"), [(64, [-0.1226, 0.1967]), (576, [-0.0284, -0.0027])])
def test_the_rotations_that_packages_rely_on_never_change(size, expected):
    rotated = bases.rotate(torch.eye(size))
    assert torch.allclose(bases.rotate(rotated, back=True), torch.eye(size), atol=1e-5)
    assert rotated[[0, 5], [1, -1]].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def conversion(tiny, tmp_path_factory):
    folder, output = tiny("gemma", num_hidden_layers=2, **TIED), tmp_path_factory.mktemp("package") / "a.mlpackage"
    return folder, convert_cli.convert(folder, output=output, length=8, weights="lut6", calibration="none")


def test_the_gate_compares_rotated_layers_in_the_models_own_basis(conversion):
    result = conversion[1]
    assert result.passed and Bundle.open(result.path).metadata.stream_is_rotated
    errors = [layer.error for layer in result.report.variants[0].layers]
    assert len(errors) == 2 and max(errors) < 0.15


def test_the_quantised_reference_undoes_each_step_and_takes_no_other_origin(conversion, tmp_path):
    source, bundle = Source.open(str(conversion[0])), Bundle.open(conversion[1].path)

    def distances():
        model, plain = source.load(), source.load()
        quantised_reference.substitute(model, bundle, tmp_path, silent)
        pairs = ((name, ours, plain.get_parameter(name)) for name, ours in model.named_parameters() if ours.dim() == 2)
        return {name: float(deferred.whole((ours - theirs).norm() / theirs.norm())) for name, ours, theirs in pairs}

    origins, found = bundle.metadata.weight_origins, distances()
    assert {"model.embed_tokens.weight.from_0", "model.embed_tokens.weight.from_64"} <= origins.keys()
    assert all(0.001 < distance < 0.05 for distance in found.values())
    path = "model.layers.0.mlp.up_proj.weight"
    origins[path] = dataclasses.replace(origins[path], gain="model.norm.weight")
    assert distances() == found | {path: 0}
