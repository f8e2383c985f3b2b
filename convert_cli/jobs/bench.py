"""`convert bench PACKAGE`: tries a package on this Mac's Core ML, with each choice of compute units."""

import json
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from convert_cli import tasks
from convert_cli.device import trial, workloads
from convert_cli.errors import InputError
from convert_cli.package import filenames
from convert_cli.package.bundle import Bundle
from convert_cli.parity import limits
from convert_cli.parity.passages import PASSAGES
from convert_cli.progress import Progress
from convert_cli.runtime.driver import open_bundle
from convert_cli.runtime.selection import choose_runtime
from convert_cli.settings import GateOptions
from convert_cli.source import tokenizer as tokenizers
from convert_cli.version import __version__

CHILD = (sys.executable, "-m", trial.__name__)


@dataclass(frozen=True)
class Result:
    """A figure is None where the trial did not get that far."""

    compute_units: str
    # The name of a companion, such as an image encoder. It is empty for the model itself.
    part: str = ""
    failure: str | None = None
    load_seconds: float | None = None
    # From the simulator's outputs, which the gate holds to PyTorch's. A model that writes no text has an error.
    mean_kl: float | None = None
    error: float | None = None
    calls_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    memory_bytes: int | None = None
    # By processor, how many ops Core ML's plan gives it.
    ops: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Bench:
    # Sentences about the package, the Mac and the method.
    setting: tuple[str, ...]
    results: tuple[Result, ...]


def bench(path: Path, units: Sequence[str], timeout: float, trust_remote_code: bool, progress: Progress) -> Bench:
    bundle = Bundle.open(path)
    settings, folder = bundle.metadata.settings, filenames.tokenizer_of(path.resolve())
    try:
        choose_runtime("coreml", settings.ios)
    except InputError as error:
        raise InputError(error.cause, "`convert verify` checks its numbers on any machine.") from error
    tokenizer = tokenizers.load(folder, folder.name, trust_remote_code)
    ids, metadata = tokenizer.encode("\n\n".join(PASSAGES)), bundle.metadata
    setting = [
        f"{metadata.model} ({tasks.of(settings)}), {bundle.bytes / 1e6:,.1f} MB, made by {metadata.version}",
        f"{_chip()}, macOS {platform.mac_ver()[0]}, coremltools {version('coremltools')}, coreml-convert {__version__}",
    ]
    results = []
    for part, one in {"": bundle, **bundle.companions}.items():
        progress("Running the simulator")
        workload = workloads.of(one, ids)
        # The simulator is not kept, because it holds weights in memory that the trials need.
        expected = np.stack(list(workload.outputs(open_bundle(one, GateOptions(runtime="simulator")))))
        most = workload.limit(limits.of_rounding(settings).max_kl or 0.0)
        setting.append(f"{part}: " * bool(part) + f"{workload}. The limit on the difference is {most:g}.")
        for name in units:
            progress(f"Trying {name}")
            found, outputs = _try(one.path, name, ids, timeout)
            if outputs is not None:
                found[workload.measure] = workload.difference(expected, outputs)
                if not found[workload.measure] <= most:
                    found["failure"] = f"Its outputs differ from the simulator's. {found.get('failure', '')}".strip()
            results.append(Result(name, part, **found))
    return Bench(tuple(setting), tuple(results))


def _try(path: Path, units: str, tokens: Any, timeout: float) -> tuple[dict[str, Any], np.ndarray | None]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / trial.TOKENS).write_text(json.dumps(tokens))
        (folder / trial.RESULTS).touch()
        ending, last_words = _run([*CHILD, str(path), units, name], timeout)
        found: dict[str, Any] = {"stage": "starting"}
        # What follows the last line break was cut short.
        for line in (folder / trial.RESULTS).read_text().split("\n")[:-1]:
            found |= json.loads(line)
        stage = found.pop("stage")
        if ending:
            found.setdefault("failure", f"{ending} while {stage}. {last_words}".strip())
        return found, np.load(folder / trial.OUTPUTS) if (folder / trial.OUTPUTS).is_file() else None


def _run(command: list[str], timeout: float) -> tuple[str, str]:
    """How the process ended if not well, and its last line of errors."""
    try:
        child = subprocess.run(command, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        return f"Stopped after {timeout:g} s", ""
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode < 0:
        return f"Crashed with {signal.Signals(-child.returncode).name}", last_words
    return f"Exited with status {child.returncode}" if child.returncode else "", last_words


def _chip() -> str:
    return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string 2>/dev/null") or platform.machine()
