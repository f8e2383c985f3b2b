"""Bad input gets status 2, its cause in a line or two, and leaves nothing behind."""

import errno
import json
import shutil
from pathlib import Path

import httpx2
import pytest
import safetensors.torch
import torch
from huggingface_hub import errors

from convert_cli.package import filenames
from convert_cli.parity.passages import PASSAGES
from convert_cli.source import location

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def refused(cli):
    def check(arguments, *words):
        before = set(Path().rglob("*"))
        status, output, message = cli(*arguments)
        message = message[message.index("error: ") :]
        assert (status, output) == (2, "")
        assert len(message.splitlines()) <= 2, message
        assert all(word in message for word in words), message
        assert set(Path().rglob("*")) == before

    return check


@pytest.fixture
def model(tiny, cli):
    return Path(shutil.copytree(tiny("llama"), "my model"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("./nowhere", ["./nowhere", "does not exist"]),
        ("gemam", ["Did you mean gemma"]),
        ("verfy a.mlpackage", ["Did you mean verify"]),
        ("gemma --target ios81", ["ios81", "Did you mean ios1"]),
        ("gemma --precision bf16", ["bf16", "fp16"]),
        ("gemma --lenght 3", ["--length"]),
        ("gemma --length 0", ["--length", "at least 1"]),
        ("gemma --length 8 --context 8", ["exclude each other"]),
        ("gemma --context 1000000000000", ["--context", "1,048,576"]),
        ("gemma --base ./nowhere", ["--base", "does not exist"]),
        ("gemma --subfolder ../up", ["--subfolder", "inside"]),
        ("gemma --max-size 1GB -o a.mlpackage", ["-o a.mlpackages"]),
        ("owner/caf\udce9", ["not valid UTF-8"]),
        ("gemma --max-kl nan", ["--max-kl"]),
        ("gemma --max-size lots", ["--max-size", "1GB"]),
        ("gemma --weights int4 --target ios17", ["int4", "ios18"]),
        ("gemma --bits 5", ["--weights"]),
        ("gemma -o out", [".mlpackage"]),
        ("gemma -o /dev/null/a.mlpackage", ["cannot be written"]),
        ("gemma --report r.pdf", [".html"]),
        ("gemma --report /dev/null/r.json", ["cannot be written"]),
        ("gemma --report r.json --no-verify", ["--no-verify"]),
        ("gemma --prompts absent.txt", ["absent.txt"]),
        ("absent.toml", ["absent.toml"]),
        ("model.gguf", ["GGUF"]),
        ("compare gemma --variants fp16,int3", ["int3"]),
        ("verify absent.mlpackage", ["does not exist"]),
        ("inspect .", ["not a Core ML package"]),
    ],
)
def test_usage(arguments, words, refused):
    refused(arguments.split(), *words)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--tensor-format *embd*=int8", ["*embd*", "model.embed_tokens.weight"]),
        ("--calibration own.txt --prompts prompts.jsonl", ["the prompt on line 2"]),
        ("--calibration prompts.jsonl --prompts prompts.jsonl", ["the prompt on line 2"]),
        ("--calibration gate.txt", ["built-in passages"]),
    ],
)
def test_compression_is_refused_before_any_long_work(options, words, model, refused, monkeypatch):
    monkeypatch.delattr("convert_cli.compress.pipeline.compress")
    monkeypatch.delattr("convert_cli.parity.reference.run")
    filler, asked = "Hello again. " * 100, 'Which of the two roads is called "Grüne Straße",\nand why?'
    Path("own.txt").write_text(filler + asked.replace(" two ", "\ntwo  "))
    Path("gate.txt").write_text(filler + PASSAGES[2])
    prompts = ["Hello again.", {"messages": [{"role": "user", "content": asked}]}, filler + "Bye."]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    refused([model, "--length", 8, "--weights", "int4", *options.split()], *words)


def test_too_small_a_size_is_refused_before_compression(tiny, refused, monkeypatch):
    monkeypatch.delattr("convert_cli.compress.pipeline.compress")
    options = "--length 8 --weights int4 --max-size 100kB --no-verify"
    refused([tiny("mixtral", intermediate_size=1024), *options.split()], "--max-size", "cannot be cut")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("context = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("context" + ".a" * 200_000 + " = 1", "nested too deeply"),
        ("context.a = 1", "nested too deeply"),
        ("context = " + "9" * 5000, "not valid TOML"),
        ('context = "64"', "without quotes"),
        ("context =\xa064", "no-break space"),
        ("target = \u201cios18\u201d", "quotation mark"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_preset(line, words, refused):
    Path("own.toml").write_text(f'model = "owner/name"\n{line}')
    refused(["own.toml"], words)


def configured(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def reweighted(change):
    def rewrite(folder):
        tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
        change(tensors)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")

    return rewrite


def written(name, content, instead_of=None):
    def write(folder):
        (folder / (instead_of or name)).unlink()
        (folder / name).write_text(content)

    return write


def cut(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


DAMAGE = {
    "cut short": cut,
    "Git LFS pointer": written("model.safetensors", POINTER),
    "not valid JSON": written("config.json", "{"),
    "GGUF": written("model.gguf", "GGUF", instead_of="config.json"),
    "no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "does not load": written("tokenizer.json", "{}"),
    "MLX": configured(quantization={"bits": 4}),
    "already quantised (gptq)": configured(quantization_config={"quant_method": "gptq"}),
    "an encoder (bert)": configured(model_type="bert"),
    "an encoder-decoder (t5)": configured(model_type="t5", is_encoder_decoder=True),
    "--trust-remote-code": configured(model_type="mine", auto_map={"AutoModelForCausalLM": "mine.Model"}),
    "lacks the weight model.layers.2.mlp.up_proj.weight": reweighted(
        lambda x: x.pop("model.layers.2.mlp.up_proj.weight")
    ),
    "model.layers.3.input_layernorm.weight, which its config leaves unused": configured(num_hidden_layers=3),
    "q_proj.bias, which": reweighted(lambda x: x.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)})),
    "predicts no tokens": configured(architectures=["LlamaForTokenClassification"]),
    "has shape [3], not [64]": reweighted(lambda x: x.update({"model.norm.weight": torch.ones(3)})),
    "model.norm.weight holds nan": reweighted(lambda x: x["model.norm.weight"].fill_(torch.nan)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_model(cause, model, refused):
    DAMAGE[cause](model)
    refused([model, "--length", 8], cause)


def test_sizes_past_the_model_or_the_package(model, converted, refused):
    refused([model, "--context", 5000], "4096 positions")
    Path("long.txt").write_text("short\n" + "long " * 10)
    refused([model, "--length", 8, "--prompts", "long.txt"], "line 2 has 49 tokens", "holds 8")
    refused(["generate", converted("llama", length=8), "long " * 10], "50 tokens", "holds 8")
    refused(["generate", converted("llama", length=8), "hi", "--chat"], "no chat template")


def test_a_package_that_is_damaged_or_of_another_model(tiny, converted, refused):
    package = Path(shutil.copytree(converted("llama", length=8), "moved/a.mlpackage"))
    refused(["verify", package, "--model", tiny("llama", seed=1)], "another model")
    refused(["verify", package], "--model")
    refused(["generate", package, "hi"], "a.tokenizer")
    (package / filenames.WEIGHTS).write_bytes((package / filenames.WEIGHTS).read_bytes()[:5000])
    refused(["verify", package, "--model", tiny("llama")], "weight.bin")


def test_a_name_that_is_both_a_preset_and_a_folder(model, refused):
    model.rename("gpt2")
    refused(["gpt2"], "./gpt2", "openai-community/gpt2")


def answer(kind, status):
    return kind("refused", response=httpx2.Response(status, request=httpx2.Request("GET", "https://huggingface.co")))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            answer(errors.GatedRepoError, 403),
            ["gated", "https://huggingface.co/google/gemma-4-E2B-it", "hf auth login"],
        ),
        (answer(errors.RepositoryNotFoundError, 404), ["neither a folder nor a model"]),
        (answer(errors.RevisionNotFoundError, 404), ["no revision"]),
        (errors.LocalEntryNotFoundError("offline"), ["cannot be reached", "HF_HUB_OFFLINE"]),
        (httpx2.ConnectError("no route"), ["cannot be reached"]),
        (OSError(errno.EROFS, "Read-only file system"), ["Read-only", "HF_HUB_CACHE"]),
    ],
)
def test_a_model_that_the_hub_does_not_give(error, words, refused, monkeypatch):
    def download(*args, **kwargs):
        raise error

    monkeypatch.setattr(location, "snapshot_download", download)
    refused(["gemma"], *words)


def test_a_crash_is_status_3(tiny, cli, monkeypatch):
    monkeypatch.setattr("convert_cli.source.model.Source.open", lambda *args: 1 / 0)
    status, _, message = cli(tiny("llama"))
    assert status == 3 and "ZeroDivisionError" in message and "Traceback" not in message
    assert "Traceback" in cli(tiny("llama"), "--verbose")[2]


def test_running_out_of_memory_is_explained(tiny, cli, monkeypatch):
    monkeypatch.setattr("convert_cli.source.model.Source.open", lambda *args: torch.empty(1 << 58))
    status, _, message = cli(tiny("llama"))
    assert status == 3 and "not enough memory" in message and "--context" in message


def test_a_name_with_markup_or_escapes_stays_text(refused):
    refused(["./[bold]a\x1b[2J"], "./[bold]a\\x1b[2J")


def test_a_report_never_replaces_an_input(model, refused):
    refused([model, "--report", model / "config.json"], "would be lost")
    refused([model, "--report", "a.mlpackage/r.json"], "inside a package")
    refused(["compare", model, "--bits", 5], "belong to compression")


def test_a_fine_tune_is_another_model(model, converted, refused):
    reweighted(lambda x: x["model.layers.1.self_attn.q_proj.weight"].mul_(1.01))(model)
    refused(["verify", converted("llama", length=8), "--model", model], "another model")


def test_a_cache_that_lacks_some_small_file_serves_offline(tiny, monkeypatch):
    def download(*args, **kwargs):
        raise errors.IncompleteSnapshotError("incomplete", str(tiny("llama")))

    monkeypatch.setattr(location, "snapshot_download", download)
    assert location.locate("owner/name", None, False, lambda *_: None).folder == tiny("llama")


def test_a_read_only_cache_serves_what_it_holds(tiny, monkeypatch):
    def download(*args, local_files_only=False, **kwargs):
        if not local_files_only:
            raise PermissionError(errno.EACCES, "Permission denied")
        return str(tiny("llama"))

    monkeypatch.setattr(location, "snapshot_download", download)
    assert location.locate("owner/name", None, False, lambda *_: None).folder == tiny("llama")


@pytest.mark.parametrize("options", [["--target", "ios17"], ["--length", 16]], ids=str)
def test_a_static_language_model_needs_states(options, tiny, refused):
    refused([tiny("llama"), "--static", *options], "--static", "ios18")


def test_a_limit_of_another_task_is_refused(tiny, refused):
    refused([tiny("llama"), "--min-cosine", 1], "--min-cosine", "--max-kl")
