"""Time and peak memory of `--images` on SmolVLM-256M, beside plain `ct.convert`. Prints Markdown rows.

python -m benchmarks.images
"""

import resource
import tempfile
from pathlib import Path

from benchmarks.speed import measure

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def row(job, *arguments):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, measured = used(), measure(*arguments)
    print(f"| {job} | {measured.seconds:.0f} s | {used() - before:.0f} s | {measured.gigabytes:.2f} GB |", flush=True)


def main():
    print("| job | time | CPU time | peak memory |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        convert = ("-m", "convert_cli", MODEL, "--images", "-o", Path(scratch) / "a.mlpackages")
        row("plain `ct.convert`", "-m", "benchmarks.stock_images", MODEL, scratch)
        row("`convert MODEL --images --no-verify`", *convert, "--no-verify")
        row("`convert MODEL --images`", *convert)


if __name__ == "__main__":
    main()
