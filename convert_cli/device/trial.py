"""Runs a package on Core ML with one choice of compute units. `convert bench` starts this as a process of its own.

It adds each result to a file as soon as it has it, so that after a crash or a hang the file shows how far it came.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convert_cli import tasks
from convert_cli.device import compute_plan
from convert_cli.errors import Error
from convert_cli.package import manifest
from convert_cli.package.bundle import Bundle
from convert_cli.runtime.driver import open_bundle
from convert_cli.settings import GateOptions
from convert_cli.tasks.decoding import Decoder

# The files in the folder that the two processes share.
TOKENS, RESULTS, LOGITS = "tokens.json", "results.jsonl", "logits.npy"


def steps(decoder: Decoder, ids: Sequence[int], prompt: int) -> Iterator[np.ndarray]:
    """The logits after the prompt, and after each further token."""
    return (decoder.logits_after(ids[:length]) for length in range(prompt, len(ids) + 1))


def _measure(bundle: Bundle, units: str, folder: Path) -> Iterator[dict[str, Any]]:
    ids, prompt = json.loads((folder / TOKENS).read_text())
    settings, can_rewind = bundle.metadata.settings, manifest.can_rewind(bundle.packages[0])
    before, began = _peak_bytes(), time.perf_counter()
    yield {"stage": "loading"}
    runtime = open_bundle(bundle, GateOptions(runtime="coreml", compute_units=units))
    yield {"load_seconds": time.perf_counter() - began, "stage": "predicting"}
    # Core ML prepares each new shape and function on its first use, so the first pass is not timed.
    np.save(folder / LOGITS, np.stack(list(steps(Decoder(runtime, tasks.of_text(settings), can_rewind), ids, prompt))))
    decoder, times = Decoder(runtime, tasks.of_text(settings), can_rewind), [time.perf_counter()]
    times += (time.perf_counter() for _ in steps(decoder, ids, prompt))
    yield {
        "prompt_tokens_per_second": prompt / (times[1] - times[0]),
        "decode_tokens_per_second": (len(ids) - prompt) / (times[-1] - times[1]) if len(ids) > prompt else None,
        "memory_bytes": _peak_bytes() - before,
        "stage": "asking for the compute plan",
    }
    if compute_plan.is_available(settings.ios):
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
