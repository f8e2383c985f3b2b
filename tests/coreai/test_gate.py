"""The gate runs a saved bundle on Apple's runtime. It passes each kind of model, and fails each kind of damage."""

import hashlib
import shutil
from pathlib import Path

import pytest

import convert_cli
from convert_cli.coreai import internals
from convert_cli.coreai.bundle import AIBundle
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.program import Program
from convert_cli.coreai.run import engine
from convert_cli.coreai.summary import Argument, summarise


@pytest.fixture(scope="module")
def checked(model, tmp_path_factory):
    """A compressed bundle that passed as it is."""
    output = tmp_path_factory.mktemp("checked") / "llama"
    return convert_cli.convert(model, output=output, target="macos27", context=6, weights="lut6", calibration="none")


def test_a_small_bundle_runs_as_it_was_saved(checked):
    assert checked.passed and checked.report.runtime == "coreai"
    assert "lut6" in summarise(AIBundle.open(checked.path)).weights
    assert "on the saved file as it is" in (checked.path / "llama.card.md").read_text()


def wrong_activation(program):
    op = [op for op in program.ops if op.name == "coreai.silu"][1]
    with ir.InsertionPoint(op):
        op.result.replace_all_uses_with(ops.gelu(op.operands[0]))
    op.erase()


def lost_write(program):
    """Attention sees this call's values, and the next call does not."""
    write = [op for op in program.ops if op.name == "coreai.write_handle"][3]
    read, update = program.ops[program.ops.index(write) + 1], write.operands[1]
    read.results[0].replace_all_uses_with(update)
    write.operands[1] = update.owner.operands[0]


def damaged_weight(path):
    saved = AIBundle.open(path)
    with saved.program() as program:
        value = program.values[saved.metadata.weight_origins["model.layers.1.mlp.up_proj.weight"].value]
        codes = program.stored(value.owner.operands[0])
    with saved.file.path.open("r+b") as file:
        file.seek(codes.offset)
        file.write(bytes(codes.size // 16))


def edited(change):
    def damage(path):
        with internals.context():
            program = Program(internals.load(file := AIBundle.open(path).file.path))
            change(program)
            internals.save(program.module, path / "edited")
        (path / "edited").replace(file)

    return damage


@pytest.mark.parametrize(
    ("damage", "runtime"),
    [(damaged_weight, "coreai-widened"), (edited(wrong_activation), "coreai-widened"), (edited(lost_write), "coreai")],
    ids=["weight", "activation", "cache write"],
)
def test_damage_fails(checked, model, tmp_path, damage, runtime):
    damage(copy := shutil.copytree(checked.path, tmp_path / "copy"))
    asset = copy / "model.aimodel"
    (asset / "main.hash").write_bytes(hashlib.sha256((asset / "main.mlirb").read_bytes()).digest())
    (variant,) = convert_cli.verify(copy, model=model, runtime=runtime).variants
    assert variant.verdict == "fail" and not any("from compression" in failure.reason for failure in variant.failures)
    assert variant.first_diverging_layer == (1 if runtime == "coreai-widened" else None)


def test_windows_shared_caches_and_heads_of_two_widths_pass_in_stages(tiny, tmp_path, monkeypatch):
    # This splits the tables too.
    monkeypatch.setattr(engine, "STAGE_WEIGHTS", 20_000)
    model = tiny("gemma4_text", hidden_size=32, intermediate_size=32)
    done = convert_cli.convert(model, output=tmp_path / "a", target="ios27", context=12, runtime="coreai-widened")
    assert done.passed and len(done.report.variants[0].layers) == 4
    assert summarise(AIBundle.open(done.path)).states["keyCache"] == Argument("fp16", (3, 1, 2, None, 16))


def test_a_hybrid_mixture_passes_in_fp16_and_int4(tiny, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4}
    mamba = {
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 32,
    }
    options = {"context": 6, "calibration": "none", "runtime": "coreai-widened", "output": tmp_path}
    # The formats are fixed, so that the default budget does not decide what this tests.
    options["tensor_formats"] = {"*": "int8", "*.experts.*": "int4"}
    report = convert_cli.compare(
        tiny("granitemoehybrid", **sizes, **mamba), target="ios27", variants="fp16,int4", **options
    )
    assert [variant.verdict for variant in report.variants] == ["pass", "pass"]
    summary = summarise(AIBundle.open(tmp_path / "granitemoehybrid-int4.coreai"))
    assert list(summary.states) == ["keyCache", "valueCache", "recurrentState"] and not summary.can_rewind
    assert summary.composites["gather_mm"] == 4 and "int4" in summary.weights


def test_an_op_that_core_ai_lacks_is_refused_by_name(model, tmp_path, monkeypatch):
    known = {name: lowering for name, lowering in internals.torch_lowerings().items() if name != "silu.default"}
    monkeypatch.setattr(internals, "torch_lowerings", lambda: known)
    with pytest.raises(convert_cli.ConversionError, match=r"no form of aten.silu.default in model.layers.\d.mlp"):
        convert_cli.convert(model, output=tmp_path / "a", target="ios27", context=6, verify=False)


def test_a_stored_bundle_still_passes():
    assert convert_cli.verify(Path(__file__).parents[1] / "stored" / "format-2" / "bundle").verdict == "pass"
