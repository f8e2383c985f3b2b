"""Nothing is lost: each way in which a run can end badly is tried."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import convert_cli
from convert_cli.errors import InputError
from convert_cli.package import destination, layout, writer
from convert_cli.parity import limits

# Publishes a package that holds the given text, and is killed at the given call into the operating system.
PUBLISH = """
import os, signal, sys
from pathlib import Path
from convert_cli.package import destination, layout

target, text, calls = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
if sys.argv[4] == "no exchange":
    destination._exchange = lambda *_: False

def count(event, arguments):
    global calls
    if event == "open" or event.startswith(("os.", "shutil.", "ctypes.")):
        if (calls := calls - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
with destination.staged(target) as staging:
    (staging.package / layout.WEIGHTS).parent.mkdir(parents=True)
    layout.tokenizer_of(staging.package).mkdir()
    for file in (layout.MANIFEST, layout.MODEL, layout.WEIGHTS):
        (staging.package / file).write_text("coreml-convert.format " + text)
    staging.publish(passed=True)
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def previous(converted, tmp_path):
    """A working package that a run is about to replace."""
    shutil.copytree(converted("llama", length=8).parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "llama.mlpackage"


def start(model, output, **options):
    command = [sys.executable, "-m", "convert_cli", model, "--length", "16", "-o", output]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("swap", ["exchange", "no exchange"])
def test_a_kill_at_any_moment_leaves_a_whole_package(swap, tmp_path):
    target = tmp_path / "a.mlpackage"

    def publish(text, calls):
        return subprocess.run(
            [sys.executable, "-S", "-c", PUBLISH, target, text, str(calls), swap], env=environment
        ).returncode

    # Only these modules are loaded, so that each of the many runs is quick.
    package = tmp_path / "lean" / "convert_cli"
    shutil.copytree(Path(convert_cli.__file__).parent, package, ignore=shutil.ignore_patterns("configs"))
    (package / "__init__.py").write_text("")
    environment = os.environ | {"PYTHONPATH": str(package.parent), "PYTHONSAFEPATH": "1"}
    assert publish("0", 0) == 0
    for calls in range(1, 1000):
        status = publish(str(calls), calls)
        if swap == "exchange":
            assert len(contents(target)) == 3 and len(set(contents(target).values())) == 1
        with destination.staged(target):
            assert len(contents(target)) == 3 and len(set(contents(target).values())) == 1
        assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mlpackage", "a.tokenizer", "lean"]
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert calls > 20 and (target / layout.MODEL).read_text().endswith(f" {calls}")


def test_a_second_run_is_refused_and_ctrl_c_leaves_the_previous_package(tiny, previous, cli):
    before = contents(previous.parent)
    with start(tiny("llama"), previous, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as first:
        while not first.stderr.readline().startswith("Exporting"):
            time.sleep(0.01)
            assert first.poll() is None
        first.send_signal(signal.SIGSTOP)
        status, _, errors = cli(tiny("llama"), "-o", previous)
        first.send_signal(signal.SIGINT)
        first.send_signal(signal.SIGCONT)
        assert first.wait() == 130
        assert "Traceback" not in first.stderr.read()
    assert status == 2 and "Another run is writing" in errors
    assert contents(previous.parent) == before and len(list(previous.parent.iterdir())) == 2


def test_a_disk_that_fills_leaves_the_previous_package(tiny, previous):
    before = contents(previous.parent)
    with start(
        tiny("llama"), previous, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)
    ) as run:
        errors = run.communicate()[1]
    assert run.returncode == 2 and "Make room" in errors
    assert contents(previous.parent) == before


def test_too_little_room_is_refused_before_any_work(tiny, previous, monkeypatch):
    stages, usage = [], shutil.disk_usage(previous)
    monkeypatch.setattr(writer.shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(InputError, match="GB free"):
        convert_cli.convert(tiny("llama"), output=previous, progress=lambda stage, *_: stages.append(stage))
    assert not any(stage.startswith(("Exporting", "Running")) for stage in stages)


def test_a_package_that_fails_the_gate_is_kept_apart(tiny, previous, cli):
    before = contents(previous)
    assert limits.of_rounding(convert_cli.settings.Settings()).max_kl > 1e-12
    status, output, _ = cli(tiny("llama"), "--length", 16, "--max-kl", 1e-12)
    assert status == 1 and "FAIL" in output and "llama.failed.mlpackage" in output
    assert contents(previous) == before
    assert cli("verify", "llama.failed.mlpackage", "--model", tiny("llama"))[0] == 0


@pytest.mark.parametrize(
    "file",
    ["b.mlpackage", "b.mlpackage/notes.txt", "b.tokenizer/tokenizer.json", "b.failed.mlpackage/Manifest.json",
     "llama.mlpackage/notes.txt", "llama.tokenizer/notes.txt"],
)  # fmt: skip
def test_what_is_not_ours_is_never_replaced(file, tiny, previous, cli):
    (previous.parent / file).parent.mkdir(exist_ok=True)
    (previous.parent / file).write_text("mine")
    before = contents(previous.parent)
    status, _, errors = cli(tiny("llama"), "-o", file.split(".")[0] + ".mlpackage")
    assert status == 2 and "Move it" in errors
    assert contents(previous.parent) == before
