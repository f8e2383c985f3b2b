"""Wall time and peak resident memory of whole processes, beside the stock recipe. Prints Markdown rows.

    python -m benchmarks.speed [--shapes FOLDER] [GROUP ...]

All groups take about an hour on two cores, 60 GB of disk, and 17 GB of memory for the stock recipe at 1B.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATE = "generate PACKAGE Once --max-new-tokens 16"


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float
    output: str


def measure(*arguments, statuses=(0,)):
    """The kernel's peak counts mapped pages, and the children that the process waited for."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        # Kept calibration results would flatter every run but the first.
        variables = os.environ | {"COREML_CONVERT_CACHE_GB": "0"}
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        for stream in (output, errors):
            stream.seek(0)
        if process.returncode not in statuses:
            sys.exit(f"{arguments} ended with {process.returncode}:\n{output.read()}{errors.read()[-2000:]}")
        return Measured(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output.read())


class Bench:
    def __init__(self, shapes, scratch):
        self.shapes, self.scratch, self.package = shapes, scratch, scratch / "a.mlpackage"

    def model(self, name):
        if name != SMOL and not (self.shapes / name / "model.safetensors.index.json").exists():
            measure("-m", "benchmarks.shapes", name, self.shapes / name)
        return name if name == SMOL else self.shapes / name

    def row(self, name, job, measured, note=""):
        print(f"| {name} | {job} | {measured.seconds:.2f} s | {measured.gigabytes:.2f} GB | {note} |", flush=True)

    def stock(self, name):
        measured = measure("-m", "benchmarks.stock", self.model(name), self.scratch / "stock.mlpackage")
        self.row(name, "the stock recipe", measured)
        return measured

    def run(self, name, template, beside=None, rounds=1, statuses=(0,)):
        """In `template`, MODEL and PACKAGE stand for paths. With several rounds, the median is shown."""
        words = {"MODEL": self.model(name), "PACKAGE": self.package} if name else {}
        arguments = [words.get(word, word) for word in shlex.split(template)]
        if template.startswith("MODEL"):
            arguments += ["-o", self.package]
        runs = [measure("-m", "convert_cli", *arguments, statuses=statuses) for _ in range(rounds)]
        measured = sorted(runs, key=lambda one: one.seconds)[rounds // 2]
        note = ""
        if beside:
            faster, smaller = beside.seconds / measured.seconds, beside.gigabytes / measured.gigabytes
            note = f"{faster:.1f}x faster, {smaller:.1f}x less memory"
        self.row(name or "", f"`convert {template}`", measured, note)

    def quick(self):
        for template in ("--help", "presets", "gemma --target ios99"):
            self.run(None, template, rounds=5, statuses=(0, 2))

    def beside_stock(self, name):
        stock = self.stock(name)
        self.run(name, "MODEL --length 32 --no-verify", stock, rounds=3)
        self.run(name, "MODEL --no-verify", stock)
        self.run(name, "MODEL", stock)
        return stock

    def small(self):
        self.run(SMOL, "compare MODEL", self.beside_stock(SMOL))
        print(measure("-m", "benchmarks.simulator", SMOL, self.package).output, end="")

    def medium(self):
        self.beside_stock("gemma3-1b")

    def streaming(self):
        for name in ("gemma4-e2b", "llama3-8b"):
            floor = measure("-m", "benchmarks.floor", self.model(name), self.scratch / "floor")
            (self.scratch / "floor").unlink()
            self.row(name, "read, cast and write", Measured(float(floor.output), floor.gigabytes, ""))
            self.run(name, "MODEL --no-verify")

    def large(self):
        for name in ("gemma4-e2b", "llama3-8b"):
            self.run(name, "MODEL")

    def commands(self):
        for name in (SMOL, "gemma3-1b"):
            self.run(name, "compare MODEL --context 256")
            call = "import convert_cli, sys; convert_cli.convert(sys.argv[1], output=sys.argv[2], context=256)"
            self.row(name, "`convert()` in Python, context 256", measure("-c", call, self.model(name), self.package))
            self.run(name, "MODEL --context 256")
            for template in ("verify PACKAGE", "inspect PACKAGE", GENERATE):
                self.run(name, template)

    def experts(self):
        for name in ("granite-moe-1b", "mixtral-3-layers"):
            for template in ("MODEL --no-verify", "MODEL", GENERATE):
                self.run(name, template)

    def weights(self, name=SMOL, flags=""):
        for weights in ("int8", "int4", "lut6", "lut4"):
            self.run(name, f"MODEL --weights {weights}{flags} --no-verify")
            self.run(name, GENERATE)

    def rounding(self):
        self.weights("gemma3-1b", " --calibration none")

    def calibration(self):
        for weights in ("int4", "lut4"):
            self.run("gemma3-1b", f"MODEL --weights {weights} --no-verify")

    def scaling(self):
        for name in ("12-layers", "120-layers"):
            self.run(name, "MODEL --context 256")
        for context in (800, 8000):
            self.run(SMOL, f"MODEL --context {context}")
        self.run(SMOL, "MODEL --context 256 --no-verify")
        for count in (20, 200):
            file = self.scratch / f"{count}.txt"
            file.write_text("".join(f"Question {n}: what is {n} times {n + 7}, and why?\n" for n in range(count)))
            verified = measure("-m", "convert_cli", "verify", self.package, "--prompts", file)
            self.row(SMOL, f"`convert verify PACKAGE` with {count} prompts", verified)


GROUPS = (
    *("quick", "small", "medium", "streaming", "large", "scaling"),
    *("commands", "experts", "weights", "rounding", "calibration"),
)


@click.command(help=__doc__)
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("--shapes", type=Path, default=Path("build/shapes"), help="Where the random checkpoints are kept.")
def main(groups, shapes):
    shapes.mkdir(parents=True, exist_ok=True)
    print("| model | job | time | peak memory | beside the stock recipe |\n| --- | --- | --- | --- | --- |")
    for group in groups or GROUPS:
        with tempfile.TemporaryDirectory(dir=shapes) as scratch:
            getattr(Bench(shapes, Path(scratch)), group)()


if __name__ == "__main__":
    main()
