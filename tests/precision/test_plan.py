"""What the precision stage measures, and what it leaves alone."""

import filecmp

import numpy as np
import pytest
import torch
from torch.fx import Graph

import convert_cli
from convert_cli import tasks
from convert_cli.export import pipeline as exporting
from convert_cli.jobs.planning import Planner
from convert_cli.package import filenames
from convert_cli.package.bundle import Bundle
from convert_cli.precision import overflow, text
from convert_cli.precision.ranges import FP16_MAX, Range
from convert_cli.progress import silent
from convert_cli.settings import Settings
from convert_cli.simulator.kernels import linear, normalization
from convert_cli.simulator.simulator import Simulator
from convert_cli.source.model import Source
from convert_cli.tasks.decoding import Decoder
from tests import tiny as checkpoints
from tests.precision import hot_spots

SHORT = Settings(length=16)


def ops(plan):
    return [node.target for section in plan.sections for node in section.nodes]


def planner(folder, calibration=None):
    return Planner(Source.open(str(folder)), SHORT, calibration, silent)


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "gpt2"])
def test_a_model_that_needs_nothing_gets_no_extra_op(kind, tiny):
    planned = planner(tiny(kind))
    assert planned.repairs(SHORT) == ()
    assert ops(planned.plan(SHORT)) == ops(exporting.plan(planned.graph(SHORT), tasks.of(SHORT).interface))


@pytest.mark.parametrize("name", ["gated_product", "branch_before_its_norm", "attention_scores"])
def test_a_repair_that_weights_absorb_adds_no_op(name, tmp_path):
    planned = planner(hot_spots.write(name, tmp_path))
    assert planned.repairs(SHORT)
    assert ops(planned.plan(SHORT)) == ops(exporting.plan(planned.graph(SHORT), tasks.of(SHORT).interface))


def test_the_gate_and_its_prompts_leave_the_bytes_alone_and_inspect_shows_the_plan(tmp_path, cli):
    folder = hot_spots.write("stream", tmp_path / "model")
    (tmp_path / "prompts.txt").write_text("Hello there")
    checked = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", length=16, prompts=tmp_path / "prompts.txt")
    unchecked = convert_cli.convert(folder, output=tmp_path / "b.mlpackage", length=16, verify=False)
    assert checked.passed
    for file in (filenames.MODEL, filenames.WEIGHTS):
        assert filecmp.cmp(checked.path / file, unchecked.path / file, shallow=False)
    layer = checked.report.variants[0].layers[-1]
    assert layer.reference_peak > FP16_MAX > 4 * layer.package_peak
    assert "the residual stream is scaled by 2^-" in " ".join(cli("inspect", checked.path)[1].split())


def test_a_matrix_that_is_used_in_fp32_is_stored_in_fp16(tmp_path):
    folder = hot_spots.write("scores_of_rotary_channels", tmp_path / "model")
    done = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", length=8, verify=False)
    body = Bundle.open(done.path).whole.function().body
    wide = [op.inputs["weight"][0] for op in body.ops if op.type == "linear" and op.outputs[0].type.dtype == "fp32"]
    assert [weight.producer.inputs["source_val"][0].type.dtype for weight in wide] == ["fp16", "fp16"]


def test_gains_bound_the_stream_beyond_what_any_measured_token_reaches(tmp_path):
    model = checkpoints.build("gemma2", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    layer = model.model.layers[0]
    with torch.no_grad():
        # The channel is faint on ordinary text, and only its gain says how large it can get.
        layer.mlp.down_proj.weight[5] /= 20
        layer.post_feedforward_layernorm.weight[5] = 20_000
    (repair,) = planner(checkpoints.save(model, tmp_path)).repairs(SHORT)
    peak = float(repair.detail.split()[3].strip(":").replace(",", ""))
    assert repair.kind == "scale stream" and 8 * peak < FP16_MAX


def test_calibration_text_reaches_a_token_that_the_built_in_text_misses(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "built_in", lambda *args: [[5, 6, 7]])
    folder = hot_spots.write("rare_token", tmp_path / "model")
    assert planner(folder).repairs(SHORT) == ()
    assert "scale stream" in {repair.kind for repair in planner(folder, f"a {hot_spots.RARE}").repairs(SHORT)}


@pytest.mark.parametrize(("peak", "kinds"), [(8000.0, []), (9000.0, ["saturate"]), (40_000.0, ["fp32"])])
def test_a_value_that_cannot_be_scaled_saturates_or_stays_in_fp32(peak, kinds):
    graph = Graph()
    x = graph.placeholder("x")
    node = graph.call_function(torch.ops.aten.exp.default, (x,))
    graph.output(user := graph.call_function(torch.ops.aten.sin.default, (node,)))
    for each in (x, node, user):
        each.meta["val"] = torch.zeros(1)
    assert [repair.kind for repair in overflow.contain({node: Range(peak, 8 * peak, 1.0)}, (), True)] == kinds
    unseen = torch.fx.GraphModule({}, graph)(torch.tensor([1000.0]))
    assert bool(unseen.isfinite()) == (kinds == ["saturate"])
    assert user.meta.get("fp32", False) == (kinds == ["fp32"])


def test_the_text_keeps_to_its_budget_and_to_the_embedding():
    tokenizer = checkpoints.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<unused{n}>" for n in range(3000)] + ["<past>"]})
    tokenizer.chat_template = "{{ raise_exception('no') if messages[0].role == 'system' }}<unused1234>{{ messages }}"
    texts = text.built_in(tokenizer, len(tokenizer) - 1, [77])
    tokens = [token for each in texts for token in each]
    assert len(tokens) == text.BUDGET and max(tokens) < len(tokenizer) - 1
    assert [77] in texts and tokenizer.convert_tokens_to_ids("<unused1234>") in tokens


def test_packed_texts_know_where_each_starts():
    first, second = text.packed([[5, 6, 7], [8], [9, 10]], 4)
    assert (first.ids, first.starts) == ((5, 6, 7, 8), (0, 0, 0, 3))
    assert (second.ids, second.starts) == ((9, 10, 5, 6), (0, 0, 2, 2))


def test_a_weight_that_no_scaling_fits_is_refused(tmp_path):
    model = checkpoints.build("llama", num_hidden_layers=1)
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight[0] = 0
        model.model.layers[0].self_attn.v_proj.weight[0, 0] = 1e6
    with pytest.raises(convert_cli.ConversionError, match=r"v_proj.weight reaches .*\n.*fp32"):
        convert_cli.convert(checkpoints.save(model, tmp_path / "m"), output=tmp_path / "a.mlpackage", length=8)


@pytest.mark.parametrize(("dtype", "is_right"), [(torch.float32, True), (torch.float16, False)])
def test_the_simulator_grants_no_fp32_inside_attention_or_a_norm(dtype, is_right):
    x = torch.tensor([[[300.0, -300.0], [301.0, 0.0]]], dtype=dtype)
    attended = linear.scaled_dot_product_attention(x, x, x)
    assert torch.allclose(attended, torch.nn.functional.scaled_dot_product_attention(*[x.float()] * 3)) == is_right
    assert np.allclose(normalization.layer_norm(x, [-1])[0, 0], [1, -1]) == is_right


def test_a_state_that_grows_along_a_run_of_one_token_holds_for_the_whole_context(tmp_path):
    model = checkpoints.build("mamba2", num_hidden_layers=1)
    with torch.no_grad():
        model.backbone.layers[0].mixer.A_log[:] = -10
        model.backbone.layers[0].mixer.conv1d.weight[:128] *= 1000
    done = convert_cli.convert(checkpoints.save(model, tmp_path / "m"), output=tmp_path / "a.mlpackage", verify=False)
    decoder = Decoder(Simulator(Bundle.open(done.path).whole), tasks.of(done.settings), can_rewind=False)
    for token in checkpoints.tokenizer().encode("0x"):
        ids = [token] * done.settings.context
        with torch.no_grad():
            expected = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        np.testing.assert_allclose(decoder.logits_after(ids), expected, atol=0.05)


def test_the_date_in_a_chat_template_is_fixed():
    tokenizer = checkpoints.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y') }}{{ messages[-1].content }}"
    assert tokenizer.encode("14 March 2025Set a timer.") in text.built_in(tokenizer, 259, [])
