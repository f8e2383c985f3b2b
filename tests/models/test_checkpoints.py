"""Checkpoints in the forms in which they are published, against the model that was saved."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig

import convert_cli
from conformance.models import shrink
from convert_cli.errors import InputError
from convert_cli.source.deferred import whole
from convert_cli.source.model import Source
from tests import tiny as checkpoints

IDS = torch.arange(3, 19)[None]


@torch.no_grad()
def assert_loads_as(folder, model):
    actual = whole(Source.open(str(folder)).load()(IDS).logits)
    torch.testing.assert_close(actual, model(IDS).logits, atol=1e-4, rtol=0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("form", ["safetensors", "safetensors shards", "bin", "bin shards"])
def test_each_dtype_and_form(dtype, form, tmp_path):
    model = checkpoints.build("gpt2").to(dtype)
    checkpoints.save(model, tmp_path, max_shard_size="200kB" if form == "safetensors shards" else "1GB")
    if form.startswith("bin"):
        (tmp_path / "model.safetensors").unlink()
        weights = model.state_dict()
        files = {
            name: f"part{number % 3}.bin" if "shards" in form else "pytorch_model.bin"
            for number, name in enumerate(weights)
        }
        for file in set(files.values()):
            torch.save({name: weights[name] for name in files if files[name] == file}, tmp_path / file)
        if "shards" in form:
            (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert any(tmp_path.glob("*.index.json")) == ("shards" in form)
    assert_loads_as(tmp_path, model.float())


def test_a_wrapper_whose_tower_cannot_be_built(tmp_path):
    model = checkpoints.build("gemma3n_text")
    checkpoints.save_in_wrapper(model, AutoConfig.for_model("gemma3n", text_config=model.config.to_dict()), tmp_path)
    assert_loads_as(tmp_path, model)


def test_a_wrapper_whose_experts_are_stored_one_by_one(tmp_path):
    config = shrink.config("dots3_note")
    model = checkpoints.from_config(config)
    checkpoints.save_in_wrapper(model, config, tmp_path)
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("method", ["gptq", "mxfp4", "bitsandbytes"])
def test_a_quantised_config_is_refused_by_name(method, tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"already quantised \\({method}\\)"):
        Source.open(str(tmp_path))


@pytest.mark.parametrize(("dtype", "named"), [(torch.float8_e4m3fn, "is in FP8"), (torch.int8, "holds integers")])
def test_quantised_tensors_are_refused_though_the_config_is_silent(dtype, named, tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    name, weights = (
        "model.layers.1.mlp.up_proj.weight",
        safetensors.torch.load_file(tiny("llama") / "model.safetensors"),
    )
    weights |= {name: (weights[name] * 100).to(dtype), f"{name}_scale": torch.tensor(0.01)}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"{name} {named}"):
        Source.open(str(tmp_path)).load()


REMOTE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class DoubledConfig(LlamaConfig):
    model_type = "doubled"

class Doubled(LlamaForCausalLM):
    config_class = DoubledConfig

    def forward(self, **inputs):
        result = super().forward(**inputs)
        result.logits = result.logits * 2
        return result
"""


def test_a_repositorys_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    from convert_cli.package.reader import Package
    from convert_cli.runtime import callers
    from convert_cli.runtime.simulator import Simulator

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = shutil.copytree(tiny("llama"), tmp_path / "doubled"), tmp_path / "ran"
    (folder / "own.py").write_text(REMOTE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.DoubledConfig", "AutoModelForCausalLM": "own.Doubled"}
    options = {"output": tmp_path / "out.mlpackage", "length": 16, "precision": "fp32"}

    # A type that transformers knows gets transformers' code.
    edit(folder / "config.json", auto_map=classes)
    assert_loads_as(folder, checkpoints.build("llama"))
    edit(folder / "config.json", model_type="doubled")
    with pytest.raises(InputError, match="--trust-remote-code"):
        convert_cli.convert(folder, **options)
    assert not mark.exists()

    done = convert_cli.convert(folder, trust_remote_code=True, **options)
    logits = Simulator(Package.open(done.path)).start().predict(callers.fixed(IDS[0].tolist(), [1] * 16))["logits"]
    assert done.passed and mark.exists()
    torch.testing.assert_close(torch.from_numpy(logits), 2 * checkpoints.build("llama")(IDS).logits, atol=1e-4, rtol=0)
