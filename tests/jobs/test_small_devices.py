"""Split, static and last-logits packages."""

import json
import platform
import shutil

import coremltools as ct
import numpy as np
import pytest

import convert_cli
from convert_cli.errors import InputError
from convert_cli.package.bundle import Bundle
from convert_cli.parity import limits
from convert_cli.settings import Settings
from convert_cli.simulator.simulator import Simulator
from convert_cli.tasks import stateful
from tests.parity.damage import Copy
from tests.runtime.test_coreml import StandIn


@pytest.mark.parametrize(
    "options",
    [
        {"context": 80, "max_size": "160kB"},
        {"length": 24, "max_size": "160kB", "last_logits": True},
        {"context": 80, "last_logits": True},
        {"context": 150, "static": True},
        {"context": 80, "static": True, "last_logits": True, "max_size": "300kB", "weights": "int8"},
    ],
    ids=str,
)
@pytest.mark.sweep
def test_each_form_passes_at_the_limits_of_a_whole_package(options, tiny, tmp_path, cli):
    done = convert_cli.convert(tiny("gemma4_text"), **options)
    (variant,) = done.report.variants
    assert done.passed, variant.failures
    assert "weights" in options or variant.limits == limits.of_rounding(Settings())
    assert len(variant.layers) == 4
    bundle = Bundle.open(done.path)
    if done.settings.max_size:
        assert len(bundle.packages) > 2 and max(one.bytes for one in bundle.packages) <= done.settings.max_size
    if done.settings.last_logits:
        assert bundle.whole.outputs["logits"].shape == (1, 1, 320) and variant.positions > 20
    assert cli("inspect", done.path)[0] == 0


def test_an_app_needs_only_the_manifest(converted):
    folder = converted("gemma4_text", context=64, max_size=160_000)
    manifest, bundle = json.loads((folder / "manifest.json").read_text()), Bundle.open(folder)
    assert (folder / manifest["tokenizer"] / "tokenizer.json").is_file()
    assert [folder / entry["path"] for entry in manifest["packages"]] == [one.path for one in bundle.packages]
    sessions = [Simulator(package).start() for package in bundle.packages]
    whole = Simulator(Bundle.open(converted("gemma4_text", context=64)).whole).start()
    for ids, earlier in ((range(40, 103), 0), ([5], 63)):
        values = dict(feed := stateful.feed("swift", ids, earlier))
        for entry, session in zip(manifest["packages"], sessions, strict=True):
            values |= session.predict(
                {one["name"]: values[one["name"]] for one in entry["functions"]["main"]["inputs"]}
            )
        np.testing.assert_allclose(values["logits"], whole.predict(feed)["logits"], atol=0.01)


def test_a_static_package_has_no_flexible_shape_no_fp32_and_one_copy_of_its_weights(converted):
    package = Bundle.open(converted("mistral", context=80, static=True)).whole
    assert {name: one.inputs["inputIds"].shape for name, one in package.signatures.items()} == {
        "prefill": (1, 64),
        "decode": (1, 1),
    }
    results = [value for function in package.functions.values() for op in function.body.ops for value in op.outputs]
    assert not any(None in value.type.shape or value.type.dtype == "fp32" for value in results)
    prefill, decode = (
        {op.inputs["weight"][0].data.start for op in function.body.ops if op.type == "conv"}
        for function in package.functions.values()
    )
    assert prefill == decode and len(prefill) == 4 * 7 + 1


def test_a_static_chunk_may_be_padded_past_the_last_position(tiny, tmp_path):
    model = tiny("gpt2", num_hidden_layers=1, max_position_embeddings=128)
    done = convert_cli.convert(model, output=tmp_path / "a.mlpackage", static=True)
    assert done.passed and done.settings.context == 128


def test_static_functions_are_cut_alike_though_one_repeats_a_weight_for_each_token(tiny, tmp_path):
    model = tiny("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
    done = convert_cli.convert(model, output=tmp_path / "split", context=8, static=True, max_size="300kB")
    units = list(Bundle.open(done.path).compute_units.values())
    assert done.passed and units[:2] == ["cpu-only", "cpu-and-gpu"]
    assert any("packages to the GPU" in note and "lookups" in note for note in done.notes)


def test_compare_keeps_the_variants_that_fit(tiny, cli):
    model = tiny("mixtral", num_hidden_layers=1)
    status, output, message = cli("compare", model, "--length", 8, "--max-size", "200kB", "--variants", "int8,fp32")
    assert status == 3 and "int8" in output and "fp32 is left out: --max-size" in message


def test_keys_that_are_stored_as_values_fail_the_gate(converted, tmp_path):
    copy = Copy(converted("mistral", context=80, static=True), tmp_path)
    entries = copy.spec.description.metadata.userDefined
    caches = json.loads(entries["coreml-convert.caches"])
    # These are the keys and the values of the second layer.
    caches[2]["output"], caches[3]["output"] = caches[3]["output"], caches[2]["output"]
    entries["coreml-convert.caches"] = json.dumps(caches)
    (variant,) = convert_cli.verify(copy.save()).variants
    assert variant.failures and variant.first_diverging_layer == 1


def test_a_damaged_folder_is_refused(converted, tmp_path):
    folder = shutil.copytree(converted("gemma4_text", context=64, max_size=160_000), tmp_path / "split")
    manifest = json.loads((folder / "manifest.json").read_text())
    first, second, *rest = manifest["packages"]
    for packages, message in (
        ([first, *rest], "no earlier package gives"),
        ([first, second], "gives no logits"),
        ([first | {"path": "../elsewhere.mlpackage"}], "inside its own folder"),
    ):
        (folder / "manifest.json").write_text(json.dumps(manifest | {"packages": packages}))
        with pytest.raises(InputError, match=message):
            Bundle.open(folder).whole  # noqa: B018
    with pytest.raises(InputError, match="one part of a split model"):
        convert_cli.verify(folder / first["path"])


def test_core_ml_runs_a_folder_one_package_after_another(converted, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    folder = converted("gemma4_text", context=64, max_size=160_000)
    monkeypatch.setattr(ct.models, "MLModel", StandIn)
    report = convert_cli.verify(folder, compute_units="cpu-and-ne")
    assert (report.verdict, report.runtime, report.compute_units) == ("pass", "coreml", "cpu-and-ne")
