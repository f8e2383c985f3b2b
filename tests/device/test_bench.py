"""`convert bench`, with stand-ins for Core ML. Nothing here runs on Core ML."""

import json
import platform
import sys

import click
import coremltools as ct
import pytest

import convert_cli
from convert_cli.cli import bench as command
from convert_cli.device import compute_plan, trial
from convert_cli.errors import InputError
from convert_cli.jobs import bench
from convert_cli.progress import silent
from tests.runtime.test_coreml import StandIn
from tests.vectors import models

# It notes that the model has loaded, as a trial does.
LOADED = """import os, signal, sys, time
print('{"stage": "predicting", "load_seconds": 1.5}', file=open(sys.argv[3] + "/results.jsonl", "w"), flush=True)
"""


@pytest.fixture
def package(converted, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    return converted("mistral", context=24)


class Uneven(StandIn):
    """Wrong on the CPU, and refused by the Neural Engine."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if options["compute_units"] == ct.ComputeUnit.CPU_AND_NE:
            raise RuntimeError("Code -14\x1b[2J")

    def predict(self, data, state=None):
        factor = 1.2 if self.options["compute_units"] == ct.ComputeUnit.CPU_ONLY else 1
        return {name: result * factor for name, result in super().predict(data, state).items()}


@pytest.fixture
def uneven(monkeypatch):
    """Trials run in this process, on a stand-in."""
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    monkeypatch.setattr(ct.models, "MLModel", Uneven)
    monkeypatch.setattr(compute_plan, "_placed", lambda *_: [("GPU", "linear")] * 3 + [("CPU", "gather")])
    monkeypatch.setattr(bench, "_run", lambda arguments, timeout: trial.main(*arguments[-3:]) or ("", ""))


def test_each_choice_gets_its_own_result(package, uneven):
    done = bench.bench(package, ["cpu-and-gpu", "cpu-only", "cpu-and-ne"], 60, False, silent)
    good, wrong, refused = done.results
    assert (good.failure, good.ops) == (None, {"GPU": 3, "CPU": 1}) and good.mean_kl < 1e-9
    assert good.prompt_tokens_per_second > 0 and good.decode_tokens_per_second > 0
    assert "differ" in wrong.failure and "Code -14" in refused.failure
    text = command.markdown(done)
    assert [line.split("|")[2].strip() for line in text.splitlines()[2:5]] == ["pass", "fail", "does not load"]
    assert "macOS 15.2" in text and "\x1b" not in text


def test_a_static_embedding_is_held_to_its_relative_error(tmp_path, request):
    model = models.embedding(tmp_path / "model")
    done = convert_cli.convert(model, output=tmp_path / "a", static=True, length=16, max_size="1GB", verify=False)
    assert [
        package["compute_units"] for package in json.loads((done.path / "manifest.json").read_text())["packages"]
    ] == ["cpu-only", "cpu-and-ne"]
    request.getfixturevalue("uneven")
    done = bench.bench(done.path, ["cpu-only"], 60, False, silent)
    (wrong,) = done.results
    assert "differ" in wrong.failure and wrong.error > 0.1 and wrong.calls_per_second > 0
    assert "calls/s" in command.markdown(done) and "tok/s" not in command.markdown(done)


@pytest.mark.parametrize(
    ("code", "timeout", "failure"),
    [
        (LOADED + "os.kill(os.getpid(), signal.SIGKILL)", 60, "Crashed with SIGKILL while predicting."),
        (LOADED + "sys.exit('No room')", 60, "Exited with status 1 while predicting. No room"),
        ("import time; time.sleep(600)", 0.1, "Stopped after 0.1 s while starting."),
    ],
    ids=["crash", "exit", "hang"],
)
def test_a_crash_or_a_hang_is_a_result(code, timeout, failure, package, monkeypatch):
    monkeypatch.setattr(bench, "CHILD", (sys.executable, "-c", code))
    (result,) = bench.bench(package, ["all"], timeout, False, silent).results
    assert (result.failure, result.mean_kl) == (failure, None)


def test_off_a_mac_it_says_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(InputError, match="this is not a Mac"), click.Context(command.command) as context:
        context.invoke(command.command, package="a.mlpackage")
