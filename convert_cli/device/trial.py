"""Runs a package on Core ML with one choice of compute units. `convert bench` starts this as a process of its own.

It adds each result to a file as soon as it has it, so that after a crash or a hang the file shows how far it came.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convert_cli.device import compute_plan, workloads
from convert_cli.errors import Error
from convert_cli.package.bundle import Bundle
from convert_cli.runtime.driver import open_bundle
from convert_cli.settings import GateOptions

# The files in the folder that the two processes share.
TOKENS, RESULTS, OUTPUTS = "tokens.json", "results.jsonl", "outputs.npy"


def _measure(bundle: Bundle, units: str, folder: Path) -> Iterator[dict[str, Any]]:
    workload = workloads.of(bundle, json.loads((folder / TOKENS).read_text()))
    before, began = _peak_bytes(), time.perf_counter()
    yield {"stage": "loading"}
    runtime = open_bundle(bundle, GateOptions(runtime="coreml", compute_units=units))
    yield {"load_seconds": time.perf_counter() - began, "stage": "predicting"}
    # Core ML prepares each new shape and function on its first use, so the first pass is not timed.
    np.save(folder / OUTPUTS, np.stack(list(workload.outputs(runtime))))
    outputs, times = workload.outputs(runtime), [time.perf_counter()]
    times += (time.perf_counter() for _ in outputs)
    yield {
        **workload.speeds(times),
        "memory_bytes": _peak_bytes() - before,
        "stage": "asking for the compute plan",
    }
    if compute_plan.is_available(bundle.whole.ios):
        yield {"ops": {device: kinds.total() for device, kinds in compute_plan.placements(bundle, units).items()}}
    yield {"stage": "ending"}


def _peak_bytes() -> int:
    """macOS counts this in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(package: str, units: str, folder: str) -> None:
    with Path(folder, RESULTS).open("w") as results:
        try:
            for result in _measure(Bundle.open(Path(package)), units, Path(folder)):
                print(json.dumps(result), file=results, flush=True)
        except Error as error:
            print(json.dumps({"failure": error.cause}), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
