"""A bundle is what the Swift package of apple/coreai-models loads, and what its engines call."""

import dataclasses
import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import convert_cli
from convert_cli import backends, tasks
from convert_cli.coreai import contract, installation, internals, stop_tokens
from convert_cli.coreai.bundle import AIBundle
from convert_cli.coreai.program import producer
from convert_cli.coreai.summary import Argument, summarise
from convert_cli.settings import GateOptions
from convert_cli.tasks.decoding import Decoder
from tests import tiny as checkpoints

CACHE = Argument("fp16", (2, 1, 2, None, 8))


def test_its_files_and_metadata(bundle):
    described = json.loads((bundle / "metadata.json").read_text())
    assert (described["metadata_version"], described["kind"], described["name"]) == ("0.2", "llm", "llama")
    assert described["language"] == {
        "tokenizer": "llama",
        "vocab_size": 320,
        "max_context_length": 270,
        "embedded_tokenizer": True,
        "function_map": {"main": ["main"]},
    }
    assert (bundle / "tokenizer" / "tokenizer.json").is_file()
    assert internals.AIModelAsset.is_valid(bundle / described["assets"]["main"])


def test_its_function_and_states(bundle):
    summary = summarise(AIBundle.open(bundle))
    assert list(summary.inputs.items()) == [
        (name, Argument("int32", (1, None))) for name in ("input_ids", "position_ids")
    ]
    assert summary.outputs == {"logits": Argument("fp16", (1, None, 320))}
    assert list(summary.states.items()) == [("keyCache", CACHE), ("valueCache", CACHE)]
    assert summary.composites == {"rms_norm": 5, "rope": 4, "scaled_dot_product_attention": 2}


def test_each_layer_writes_its_own_rows_in_place(bundle):
    with AIBundle.open(bundle).program() as program:
        updates = [producer(op.operands[1]) for op in program.ops if op.name == "coreai.write_handle"]
        assert [(op.name, producer(op.operands[0]).name) for op in updates] == [
            ("coreai.slice_update", "coreai.read_handle")
        ] * 4
        assert {op.operands[-1].type.shape[0] for op in updates} == {1}


def test_the_cache_grows_and_goes_back_to_a_prefix(bundle, model):
    saved, reference = AIBundle.open(bundle), AutoModelForCausalLM.from_pretrained(model)
    runtime = backends.at(bundle).run(saved, GateOptions())
    decoder = Decoder(runtime, tasks.of_text(saved.metadata.settings), can_rewind=True)
    ids = np.random.default_rng(0).integers(3, 250, 270).tolist()
    for text, reused in ((ids[:255], 0), (ids, 255), ([*ids[:9], 7, 7], 9), (ids[:3], 2)):
        assert decoder.reusable(text) == reused
        with torch.no_grad():
            expected = reference(torch.tensor([text])).logits[0, -1]
        np.testing.assert_allclose(decoder.logits_after(text), expected, atol=0.02)


def test_the_file_has_the_bytes_that_apples_writer_gives(bundle, tmp_path):
    ours = AIBundle.open(bundle).file.path
    with internals.context():
        internals.save(internals.load(ours), tmp_path / "theirs")
    assert ours.read_bytes() == (tmp_path / "theirs").read_bytes()
    assert (ours.parent / "main.hash").read_bytes() == hashlib.sha256(ours.read_bytes()).digest()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"functions": ("main", "extend_256_8")}, "one function"),
        ({"inputs": dict.fromkeys(("position_ids", "input_ids"), Argument("int32", (1, None)))}, "inputs must be"),
        ({"outputs": {"logits": Argument("fp32", (1, None, 320))}}, "first output"),
        ({"outputs": {"logits": Argument("fp16", (1, 1, 320))}}, "first output"),
        ({"states": {"keyCache": CACHE}}, "two to four"),
        ({"states": {"keyCache": CACHE, "valueCache": Argument("fp16", (2, 1, 2, None, 4))}}, "one shape"),
        ({"states": dict.fromkeys("ab", Argument("fp16", (1, 2, None, 8)))}, "five axes"),
        ({"states": {"a": CACHE, "b": CACHE, "convCache": Argument("fp16", (4, 4))}}, "name of a cache"),
        ({"states": {"a": CACHE, "b": CACHE, "count": Argument("int32", (1,))}}, "fp16 or fp32"),
    ],
)
def test_the_lint_finds_what_an_engine_would_refuse(bundle, change, fault):
    saved = AIBundle.open(bundle)
    (found,) = contract.faults(saved, dataclasses.replace(summarise(saved), **change))
    assert fault in found


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("metadata.json", lambda data: data.replace(b'"0.2"', b'"0.1"'), "metadata_version"),
        ("metadata.json", lambda data: data.replace(b'length": 270', b'length": 999'), "made for 270"),
        ("metadata.json", lambda data: data.replace(b'"user_data"', b'"other"'), "not made by coreml-convert"),
        ("metadata.json", lambda data: data.replace(b"model.aimodel", b"../a.aimodel"), "holds no such"),
        ("metadata.json", lambda data: data[:50], "damaged"),
        ("model.aimodel/main.mlirb", lambda data: data[:-2000], "ends early"),
        ("model.aimodel/main.hash", lambda data: data[::-1], "digest"),
    ],
)
def test_inspect_names_the_damage(bundle, cli, tmp_path, file, edit, message):
    path = shutil.copytree(bundle, tmp_path / "copy") / file
    path.write_bytes(edit(path.read_bytes()))
    status, output, errors = cli("inspect", "copy")
    assert status > 1 and message in " ".join((output + errors).split())


def test_inspect_and_generate(bundle, model, cli):
    status, output, _ = cli("inspect", bundle)
    assert status == 0 and "keyCache: fp16 [2, 1, 2, any, 8]" in output and "no findings" in output
    ids = checkpoints.tokenizer()("The sea", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(model).generate(ids, max_new_tokens=4)[0, ids.shape[1] :]
    assert convert_cli.generate(bundle, "The sea", max_new_tokens=4).tokens == tuple(expected.tolist())


def test_a_turns_end_is_listed_where_apples_package_reads_it(tmp_path):
    tokenizer = checkpoints.tokenizer()
    tokenizer.add_tokens("<turn|>", special_tokens=True)
    tokenizer.add_tokens("<think>", special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"additional_special_tokens": ["<think>"]}))
    stop_tokens.declare(tmp_path, tokenizer, stops := [tokenizer.eos_token_id, len(tokenizer) - 2, 50])
    assert stop_tokens.undeclared(tmp_path, stops) == [50]
    assert json.loads(settings.read_text())["additional_special_tokens"] == ["<turn|>"]
    assert AutoTokenizer.from_pretrained(tmp_path).encode("a<turn|>P<think>") == tokenizer.encode("a<turn|>P<think>")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--length", 8], "--length is for Core ML"),
        (["--last-logits"], "--last-logits is for Core ML"),
        (["--runtime", "simulator"], "--runtime simulator is for Core ML"),
        (["-o", "a.aimodel"], "a.coreai"),
    ],
)
def test_what_belongs_to_core_ml_is_refused(model, cli, options, message, tmp_path):
    status, _, errors = cli(model, "--target", "ios27", *options)
    assert status == 2 and message in errors and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("versions", "message"), [({"absent": "1"}, "not installed"), ({"coreai-core": "9"}, "1.0.0b3 is")]
)
def test_another_beta_or_none_gets_the_install_command(model, cli, monkeypatch, versions, message):
    monkeypatch.setattr(installation, "VERSIONS", versions)
    status, _, errors = cli(model, "--target", "macos27")
    assert status == 2 and message in errors and "pip install '.[coreai]'" in errors


def test_a_compiled_copy_of_the_old_model_is_not_carried_over(bundle, model, cli, tmp_path):
    (compiled := shutil.copytree(bundle, tmp_path / "copy") / "model.aimodelc").mkdir()
    (compiled / "main").touch()
    status, _, errors = cli(model, "--target", "ios27", "-o", "copy")
    assert status == 2 and "is of the old model" in errors and compiled.exists()
