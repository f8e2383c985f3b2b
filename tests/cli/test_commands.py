import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import convert_cli
from convert_cli import presets
from convert_cli.errors import InputError
from convert_cli.jobs.building import Build
from tests.tiny import GEMMAS

TINY_CONTEXT = GEMMAS["gemma4_text"] | {"max_position_embeddings": 96}


def run(*arguments, cwd=None, python=(), **environment):
    command = [sys.executable, *python, "-m", "convert_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)


@pytest.mark.parametrize(
    ("arguments", "status", "word"),
    [
        ("--help", 0, "verify PACKAGE"),
        ("presets", 0, "google/gemma-4-E2B-it"),
        ("--version", 0, convert_cli.__version__),
        ("verify -h", 0, "--reference"),
        ("gemma --target ios99", 2, ""),
        ("", 2, "Usage: convert [OPTIONS] MODEL"),
    ],
)
def test_quick_answers_import_nothing_heavy(arguments, status, word):
    done = run(*arguments.split(), python=["-X", "importtime"])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and word in done.stdout
    assert "click" in imported and not imported & {"torch", "transformers", "coremltools", "numpy"}


@pytest.mark.parametrize(
    ("words", "offered"),
    [("ge", {"generate", "gemma"}), ("gemma --target ios1", {"ios18"}), ("verify --ref", {"--reference"})],
)
def test_shell_completion(words, offered):
    done = run(_CONVERT_COMPLETE="bash_complete", COMP_WORDS=f"convert {words}", COMP_CWORD=str(len(words.split())))
    assert offered <= {line.split(",")[1] for line in done.stdout.split()}


def test_gemma_converts_offline_from_the_hub_cache_with_no_noise(tiny, tmp_path):
    repository, commit = tmp_path / "hub" / "models--google--gemma-4-E2B-it", "a" * 40
    shutil.copytree(tiny("gemma4", text_config=TINY_CONTEXT), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    environment = {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1", "HF_TOKEN": "hf_secret"}
    done = run("gemma", "--target", "ios18", "--report", "r.json", cwd=tmp_path, **environment)
    assert done.returncode == 0, done.stderr
    assert "PASS" in done.stdout and "simulator" in done.stdout and "\x1b" not in done.stdout + done.stderr
    # On a slow machine a stage also says how far it is.
    stages = [re.sub(r": \d+% after \d+ s$", "", line) for line in done.stderr.splitlines()]
    assert all(len(line) < 50 and line[0].isupper() and ":" not in line for line in stages), done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["model"], report["revision"]) == ("google/gemma-4-E2B-it", commit)
    written = [path for path in tmp_path.rglob("*") if path.is_file() and not path.is_relative_to(repository.parent)]
    assert not any(secret in path.read_bytes() for path in written for secret in (b"hf_secret", bytes(tmp_path)))
    assert run("verify", "gemma-4-E2B-it.mlpackage", cwd=tmp_path, **environment).returncode == 0


@pytest.mark.parametrize("name", presets.shipped())
def test_each_preset_resolves(name):
    request = presets.resolve(name.upper(), {})
    assert request.model.count("/") == 1


def test_flags_override_a_preset_whose_paths_are_its_own(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "a b" / "modèle")
    preset = tmp_path / "a b" / "mine.toml"
    preset.write_bytes('\ufeffmodel = "modèle"\r\n\r\ncontext = 64\r\nmax-kl = 0.5\r\nprompts = "p.txt"\r\n'.encode())
    request = presets.resolve(str(preset), {"length": 8, "precision": None})
    assert (request.model, request.gate.prompts) == (str(preset.with_name("modèle")), str(preset.with_name("p.txt")))
    assert (request.settings.length, request.settings.context, request.gate.max_kl) == (8, None, 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = "a/b"\ncontxt = 3', "'contxt'.\nDid you mean context"),
        ("context = 3", "names no model"),
        ("model = ", "TOML"),
        ('model = "a/b"\ncontext = "many"', "--context must be a whole number"),
        ("model = 3", "in quotes"),
        ('model = "a/b"\ntrust_remote_code = true', "unknown key"),
        ("#" * (2 << 20), "limit of 1 MB"),
    ],
    ids=range(7),
)
def test_a_bad_preset(text, message, tmp_path):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        presets.resolve(tmp_path / "p.toml", {})


def test_verify_finds_a_folder_and_takes_limits_from_a_preset(tiny, converted, cli):
    package = converted("llama", length=8)
    assert cli("verify", package)[0] == 0
    Path("strict.toml").write_text(f'model = "{tiny("llama")}"\nmax_kl = 1e-12')
    assert cli("verify", package, "--model", "strict.toml")[0] == 1
    assert cli("verify", package, "--model", "strict.toml", "--max-kl", 1e-3)[0] == 0


def test_compare_shares_one_export_and_one_reference_and_writes_each_report(tiny, cli):
    reports = [part for suffix in ("json", "md", "html", "xml") for part in ("--report", f"out/r.{suffix}")]
    status, table, stages = cli("compare", tiny("llama"), "--length", 16, *reports)
    assert status == 0 and "fp32" in table and "fp16" in table
    assert [stages.count(stage) for stage in ("Exporting", "Running PyTorch", "Writing weights")] == [1, 1, 2]
    fp32, fp16 = json.loads(Path("out/r.json").read_text())["variants"]
    assert fp32["bytes"] > 1.5 * fp16["bytes"] and fp32["mean_kl"] < fp16["mean_kl"]
    assert sorted(map(str, Path().rglob("*.*"))) == sorted(reports[1::2])


def test_inspect(converted, cli):
    status, output, _ = cli("inspect", converted("gemma4_text", context=64))
    assert status == 0
    for fact in ("inputIds: int32 [1, 1..64]", "keyCache", "Cache memory", "36.9 kB", "Ops in fp16", "no findings"):
        assert fact in output


def test_inspect_shows_what_a_step_of_a_mixture_reads(converted, cli):
    output = " ".join(cli("inspect", converted("mixtral", context=16))[1].split())
    assert "Experts 1 token: gathers 294.9 kB of 589.8 kB" in output


def test_a_presets_budget_stays_with_its_format_and_its_patterns_with_the_flags():
    request = presets.resolve("gemma-iphone", {"weights": "lut4", "tensor_formats": [("*q_proj*", "fp16")]})
    own, other = (request.compression(request.settings.as_variant(name)) for name in ("lut4", "int8"))
    assert (own.bits, other.bits) == (6.4, None)
    assert [pattern for pattern, _ in own.tensor_formats] == ["*embed_tokens_per_layer*", "*q_proj*"]


def test_compare_reports_the_variants_that_could_be_built(tiny, cli, monkeypatch):
    write = Build.write

    def write_only_fp32(build, path, settings, *rest):
        if settings.precision == "fp16":
            raise convert_cli.ConversionError("It does not fit.")
        return write(build, path, settings, *rest)

    monkeypatch.setattr(Build, "write", write_only_fp32)
    status, output, errors = cli("compare", tiny("llama", num_hidden_layers=1), "--length", 4, "--report", "r.json")
    assert status == 3 and "fp32" in output and "fp16 is left out" in errors
    assert json.loads(Path("r.json").read_text())["verdict"] == "fail"


def test_a_package_that_the_runtime_cannot_run_is_kept(tiny, cli, monkeypatch):
    def refuse(*arguments):
        raise convert_cli.ConversionError("It cannot run.")

    monkeypatch.setattr("convert_cli.runtime.driver.open_bundle", refuse)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    status, _, errors = cli(tiny("llama", num_hidden_layers=1), "--length", 4, "--output=~/a.mlpackage")
    assert status == 3 and "a.failed.mlpackage" in errors
    assert sorted(map(str, Path().iterdir())) == ["a.failed.mlpackage", "a.failed.tokenizer"]
