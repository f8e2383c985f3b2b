"""What we write, held against what coremltools writes and reads."""

import filecmp
import os
import subprocess
import sys
from collections import Counter

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil.backend.mil.load import BlobWriter as TheirWriter
from coremltools.converters.mil.frontend.milproto.load import load
from transformers import AutoModelForCausalLM

import coreml_patches
from convert_cli.assemble.blob_writer import BlobWriter
from convert_cli.export.fixed_step import FixedStep
from convert_cli.package import filenames
from convert_cli.package.reader import Package
from convert_cli.simulator.simulator import Simulator
from convert_cli.tasks import fixed


def test_the_weight_file_has_coremltools_bytes(tmp_path):
    half, single, whole = (
        np.arange(count).astype(kind) for count, kind in ((45, np.float16), (64, np.float32), (7, np.int32))
    )
    theirs = TheirWriter(str(tmp_path / "theirs"))
    expected = [
        theirs.write_fp16_data(half.view(np.uint16)),
        theirs.write_float_data(single),
        theirs.write_int32_data(whole),
    ]
    del theirs
    with BlobWriter(tmp_path / "ours") as ours:
        offsets = [
            ours.write(name, np.array_split(x, 3)) for name, x in (("fp16", half), ("fp32", single), ("int32", whole))
        ]
    assert offsets == expected
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma4_text", {"context": 64}),
        ("gemma4_text", {"length": 24}),
        ("mistral", {"context": 80, "static": True}),
        ("gpt2", {"context": 8, "static": True, "weights": "lut4", "calibration": "none"}),
        ("gpt2", {"length": 8, "target": "ios16", "precision": "fp32"}),
        ("llama", {"length": 8, "weights": "int4", "calibration": "none"}),
    ],
    ids=str,
)
def test_coremltools_loads_the_package_and_infers_the_same_types(kind, options, converted):
    path = converted(kind, **options)
    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    program = load(spec, spec.specificationVersion, model.weights_dir)
    program._check_early_error_out_for_invalid_program()
    for name, function in program.functions.items():
        theirs = {var.name: var for op in function.operations for var in op.outputs}
        ours = [
            value for op in Package.open(path).functions[name].body.ops for value in op.outputs if value.name in theirs
        ]
        assert len(ours) > 100
        for value in ours:
            assert value.type.shape == tuple(
                size if isinstance(size, int | np.integer) else None for size in theirs[value.name].shape
            ), value.name


def test_a_stitched_package_matches_plain_ct_convert_of_the_same_graph(tiny, converted, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny("gemma2"), attn_implementation="eager")
    step = FixedStep(model, 24, last_logits=False)
    with torch.no_grad():
        program = coreml_patches.prepare(torch.export.export(step, step.example()))
    with coreml_patches.applied():
        ct.convert(
            program,
            inputs=[ct.TensorType(name, (1, 24), np.int32) for name in ("inputIds", "attentionMask")],
            outputs=[ct.TensorType("logits")],
            minimum_deployment_target=ct.target.iOS18,
            compute_precision=ct.precision.FLOAT32,
            skip_model_load=True,
        ).save(tmp_path / "plain.mlpackage")
    plain, ours = (
        Package.open(tmp_path / "plain.mlpackage"),
        Package.open(converted("gemma2", length=24, precision="fp32")),
    )
    feed = fixed.feed(range(30, 54), [1] * 24)
    np.testing.assert_allclose(*(Simulator(one).start().predict(feed)["logits"] for one in (ours, plain)), atol=1e-4)
    for part in ("input", "output", "state"):
        assert getattr(ours.spec.description, part) == getattr(plain.spec.description, part)
    kinds = [Counter(op.type for op in one.function().body.ops) for one in (ours, plain)]
    assert kinds[0].keys() <= kinds[1].keys()
    assert kinds[0]["linear"] == kinds[1]["linear"]
    assert kinds[0].total() <= kinds[1].total()


def run_python(arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True
    ).stdout


def test_the_same_command_gives_the_same_bytes_and_no_private_path(tiny, tmp_path):
    # Under these two seeds, Gemma's set of layer types comes in different orders.
    order = "print(*{'sliding_attention', 'full_attention'})"
    seeds = {run_python(["-c", order], PYTHONHASHSEED=str(seed)): str(seed) for seed in range(12)}
    for folder, seed in zip("ab", seeds.values(), strict=True):
        options = ["--context", "16", "-o", tmp_path / folder / "x.mlpackage", "--report", tmp_path / folder / "r.json"]
        run_python(
            ["-m", "convert_cli", tiny("gemma3_text"), *options],
            PYTHONHASHSEED=seed,
            HOME=str(tiny("gemma3_text").parent),
        )
    files = [path.relative_to(tmp_path / "a") for path in (tmp_path / "a").rglob("*") if path.is_file()]
    assert {filenames.WEIGHTS.name, "tokenizer.json", "r.json"} <= {file.name for file in files}
    assert filecmp.cmpfiles(tmp_path / "a", tmp_path / "b", files, shallow=False)[0] == files
    for file in files:
        assert tiny("gemma3_text").parent.name.encode() not in (tmp_path / "a" / file).read_bytes(), file
