"""The form that `--static` gives: what each package holds, and what an app must do to drive it."""

import copy
import json
import platform
import shutil
from collections import Counter
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import torch

import convert_cli
from convert_cli import presets, tasks
from convert_cli.device.neural_engine import notes, obstacles
from convert_cli.errors import InputError
from convert_cli.export import constants, neural_engine
from convert_cli.export.interpreter import Interpreter
from convert_cli.jobs import planning
from convert_cli.lint.pipeline import lint
from convert_cli.package import filenames
from convert_cli.package.bundle import Bundle
from convert_cli.runtime.driver import open_bundle
from convert_cli.settings import GateOptions
from convert_cli.simulator import binding
from convert_cli.simulator.simulator import Simulator
from coreml_patches.rewriting import become
from tests import tiny as checkpoints
from tests.runtime.test_coreml import StandIn

# Gemma 4's last two layers read the caches of its first two, and at this size they lie in other packages.
GEMMA = {"context": 80, "static": True, "max_size": 400_000}
# Pieces that are longer and shorter than the window of 8, and single tokens up to the end of the context.
SPANS = [(0, 5), (5, 69), (69, 70), (70, 77), (77, 78), (78, 79), (79, 80)]
IDS = np.random.default_rng(0).integers(3, 320, 80).tolist()

TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    **{kind: {"num_hidden_layers": 1} for kind in ("llama", "gpt2", "qwen3")},
    "gemma3_text": TWO_KINDS,
    "gemma4_text": TWO_KINDS | {"num_kv_shared_layers": 0, "head_dim": 256, "global_head_dim": 512},
}
FORMS = {"stateful": {"context": 12}, "fixed": {"length": 12}, "static": {"context": 12, "static": True}}


@pytest.fixture(scope="module")
def gemma(converted):
    return Bundle.open(converted("gemma4_text", **GEMMA))


@pytest.fixture(scope="module")
def expected():
    with torch.no_grad():
        return checkpoints.build("gemma4_text")(torch.tensor([IDS])).logits[0].numpy()


def calls(bundle, spans):
    task = tasks.of(bundle.metadata.settings)
    return [task.call("static", IDS[start:stop], start, range(stop - start)) for start, stop in spans]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.sweep
def test_the_lint_is_clean_and_nothing_is_in_the_neural_engines_way(kind, form, tiny, tmp_path):
    options = FORMS[form] | {"max_size": "1GB", "last_logits": kind.startswith("gemma"), "verify": False}
    bundle = Bundle.open(convert_cli.convert(tiny(kind, **MODELS[kind]), output=tmp_path / "a", **options).path)
    assert lint(bundle.whole) == []
    assert list(bundle.compute_units.values()) == (["cpu-only", "cpu-and-ne"] if form == "static" else ["cpu-and-gpu"])
    if form == "static":
        found = obstacles(bundle)
        assert (found.general, found.ops, notes(bundle)) == ((), {"prefill": {}, "decode": {}}, ())


def test_a_package_for_the_neural_engine_has_convolutions_in_fp16_and_few_transposes(gemma):
    first, *body = gemma.packages
    assert list(gemma.compute_units.values()) == ["cpu-only", *["cpu-and-ne"] * len(body)] and len(body) > 1
    assert {"inputIds", "position"} == first.inputs.keys() and not gemma.whole.states
    # The last axis moves for each layer's queries, keys, values, attention and input, and thrice outside the layers.
    for function, tokens, most_moves in (("prefill", 64, 2 * 5 + 2 * 3 + 3), ("decode", 1, 0)):
        ops = [op for package in body for op in package.functions[function].body.ops]
        kinds = Counter(op.type for op in ops)
        assert not kinds.keys() & {"gather", "linear", "scaled_dot_product_attention", "select"}
        assert {(value.type.dtype, None in value.type.shape) for op in ops for value in op.outputs} == {("fp16", False)}
        assert {op.inputs["x"][0].type.shape[2:] for op in ops if op.type == "conv"} == {(1, tokens)}
        # Seven projections in each layer, two more where it has a cache, the per-layer inputs and the head.
        assert kinds["conv"] == 4 * 7 + 2 * 2 + 2
        assert sum(op.inputs["perm"][0].data[-1] != 3 for op in ops if op.type == "transpose") <= most_moves


def test_an_app_needs_only_the_manifest(gemma, expected):
    manifest = json.loads((gemma.path / "manifest.json").read_text())
    assert [cache["slots"] for cache in manifest["caches"]] == [8, 8, 80, 80]
    assert (manifest["format"], manifest["can_rewind"]) == (2, False)
    inputs = {one["name"]: one for entry in manifest["packages"] for one in entry["functions"]["decode"]["inputs"]}
    # Whatever an empty slot holds is hidden.
    caches = {cache["input"]: np.full(inputs[cache["input"]]["shape"], 9.0) for cache in manifest["caches"]}
    sessions = [Simulator(package).start() for package in gemma.packages]
    for start, stop in SPANS:
        function, size = ("decode", 1) if stop - start == 1 else ("prefill", 64)
        values = caches | {"inputIds": [(IDS[start:stop] + [7] * size)[:size]], "position": [start]}
        for entry, session in zip(manifest["packages"], sessions, strict=True):
            wanted = entry["functions"][function]["inputs"]
            values |= session.predict({one["name"]: values[one["name"]] for one in wanted}, function)
        for cache in manifest["caches"]:
            for row, position in enumerate(range(start, stop)):
                caches[cache["input"]][:, :, position % cache["slots"]] = values[cache["output"]][:, :, row]
        np.testing.assert_allclose(values["logits"][0, : stop - start], expected[start:stop], atol=0.15)


def test_both_runtimes_hold_the_caches_and_core_ml_keeps_the_lookups_on_the_cpu(gemma, expected, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    monkeypatch.setattr(ct.models, "MLModel", StandIn)
    for name in ("simulator", "coreml"):
        runtime = open_bundle(gemma, GateOptions(runtime=name, compute_units="cpu-and-ne"))
        # The second text starts on caches that the first has filled.
        logits = torch.cat(list(runtime.output_rows([calls(gemma, SPANS + SPANS[:1])])))
        np.testing.assert_allclose(logits, [*expected, *expected[:5]], atol=0.15)
    units = [link.model("decode").options["compute_units"].name for link in runtime._links]
    assert units == ["CPU_ONLY", *["CPU_AND_NE"] * (len(units) - 1)]


def test_the_simulator_runs_the_head_on_the_wanted_rows_only(gemma, monkeypatch):
    shapes, store = set(), binding.BoundOp.store
    monkeypatch.setattr(binding.BoundOp, "store", lambda *given: shapes.add(given[2].shape) or store(*given))
    call = tasks.of(gemma.metadata.settings).call("static", IDS[:20], 0, [3, 19])
    list(open_bundle(gemma, GateOptions(runtime="simulator")).output_rows([[call]]))
    assert {shape for shape in shapes if 320 in shape} == {(1, 2, 320)}


def test_a_cache_that_the_metadata_misdescribes_is_refused(converted, tmp_path):
    path = shutil.copytree(converted("mistral", context=80, static=True), tmp_path / "a.mlpackage")
    program = path / filenames.MODEL
    program.write_bytes(program.read_bytes().replace(b'"slots":8', b'"slots":7'))
    with pytest.raises(InputError, match="does not have the cache keyCache0"):
        open_bundle(Bundle.open(path), GateOptions())


def test_a_wide_head_is_split_and_its_logits_are_joined_on_the_cpu(tiny, tmp_path, monkeypatch):
    for module in (neural_engine, planning):
        monkeypatch.setattr(module, "LONGEST_AXIS", 288)
    options = {"context": 12, "static": True, "max_size": "1GB", "weights": "lut6", "calibration": "none"}
    done = convert_cli.convert(tiny("gpt2", **MODELS["gpt2"]), output=tmp_path / "a", **options)
    bundle = Bundle.open(done.path)
    assert done.passed and list(bundle.compute_units.values()) == ["cpu-only", "cpu-and-ne", "cpu-only"]
    assert [one.shape for one in bundle.packages[-1].inputs.values()] == [(1, 12, 160)] * 2
    assert json.loads((done.path / "manifest.json").read_text())["can_rewind"]
    kernels = [op.inputs["weight"][0] for op in bundle.whole.function().body.ops if op.type == "conv"]
    palettes = [one for one in kernels if one.producer and one.producer.type == "constexpr_lut_to_dense"]
    assert palettes and all(one.producer.inputs["indices"][0].type.shape[2:] == (1, 1) for one in palettes)


def test_choices_by_a_mask_become_products():
    class Pooling(torch.nn.Module):
        def forward(self, x, weight, mask):
            rows = torch.nn.functional.linear(x, weight)
            return (
                torch.where(mask[..., None] > 0, rows, -torch.inf),
                rows * mask[..., None],
                rows[:, :3].index_select(1, mask[0, :1]),
            )

    given = torch.randn(1, 4, 8), torch.randn(5, 8), torch.tensor([[1, 1, 0, 0]])
    graph = copy.deepcopy(torch.export.export(Pooling(), given).run_decompositions({}).graph)
    _, weight, _ = graph.find_nodes(op="placeholder")
    weight.meta["constant"] = constants.as_weight(given[1])
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.where.ScalarOther):
        become(node, torch.ops.aten.where.self, *node.args[:2], constants.add(node, torch.tensor(-torch.inf), "fill"))
    neural_engine.rewrite(graph)
    early, values = (
        neural_engine.before_layers(graph),
        dict(zip(graph.nodes, ([x] for x in given), strict=False)),
    )
    for node in (node for node in graph.nodes if node.op == "call_function"):
        values[node] = Interpreter(1).evaluate(node, values)
        assert node in early or all(x.meta["val"].is_floating_point() for x in node.all_input_nodes)
    results = [values[node][0] for node in graph.output_node().all_input_nodes]
    torch.testing.assert_close(results, list(Pooling()(*given)))


def test_a_static_package_of_format_1_still_verifies_and_generates(cli, monkeypatch):
    path = Path(__file__).parents[1] / "stored/format-1/static.mlpackage"
    assert Bundle.open(path).whole.states and convert_cli.verify(path).verdict == "pass"
    simulated = cli("generate", path, "Hi")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    monkeypatch.setattr(ct.models, "MLModel", StandIn)
    assert simulated[0] == 0 and cli("generate", path, "Hi")[:2] == simulated[:2]


@pytest.mark.parametrize("name", [name for name in presets.shipped() if "iphone" in name])
def test_the_presets_pair_palettes_with_the_neural_engine_and_int4_with_the_gpu(name):
    request = presets.resolve(name, {})
    pairing = request.settings.static, request.settings.weights[:3], request.gate.compute_units
    assert pairing == ((False, "int", "cpu-and-gpu") if name.endswith("gpu") else (True, "lut", "cpu-and-ne"))
