"""python -m conformance.models [TYPE ...]: runs the types, keeps their results, and rewrites the docs' table."""

import argparse
import gc
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from conformance.models.table import REAL
from convert_cli.jobs import noise

RESULTS = Path(__file__).with_name("results.json")
_MOST_SECONDS, _MOST_BYTES = 120, 6 << 30


def _in_child(name: str, options: argparse.Namespace, folder: Path, pipe: Connection) -> None:
    from conformance.models import trial
    from tests import tiny

    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    gc.disable()
    flaw = None if name in REAL else trial.save_checkpoint(name, folder)
    precisions = ["fp16", "fp32"] if options.fp32 or name in tiny.ARCHITECTURES else ["fp16"]
    for package in options.packages:
        try:
            result = trial.outcome(name if name in REAL else folder, package, precisions)
        except Exception as error:
            traceback.print_exc(limit=-3)
            result = {"status": "crash", "cause": f"{type(error).__name__}: {trial.first_line(error)}"}
        if flaw and (result["status"] != "refused" or "has no " in result["cause"] or not folder.exists()):
            result = {"status": "untried", "cause": flaw}
        pipe.send({package: result})


def _run(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """A fork has the libraries already, and takes its faults and its memory with it."""
    results = {package: {"status": "crash", "cause": "It ran out of time or memory."} for package in options.packages}
    reader, writer = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (name, options, Path(scratch, "model"), writer)
        child = multiprocessing.get_context("fork").Process(target=_in_child, args=arguments)
        child.start()
        writer.close()
        try:
            while True:
                results |= reader.recv()
        except EOFError:
            child.join()
    return results


def _warm_up(package: str) -> None:
    """Does once, ahead of all forks, the imports and tables of a first conversion."""
    import torch

    from conformance.models import trial

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        trial.save_checkpoint("llama", Path(scratch))
        trial.outcome(scratch, package, ["fp16"])
    gc.freeze()


def main() -> int:
    from conformance.models import table, trial

    every = [*table.CAUSAL, *table.WRAPPERS, *REAL]
    parser = argparse.ArgumentParser(prog="python -m conformance.models")
    parser.add_argument("types", nargs="*", help="model types (default: all, and a few real checkpoints)")
    parser.add_argument("--failing", action="store_true", help="only those that did not pass last time")
    parser.add_argument("--packages", nargs="+", choices=trial.KINDS, default=list(trial.KINDS))
    parser.add_argument("--fp32", action="store_true", help="check every type in fp32 too")
    parser.add_argument("--table", action="store_true", help="run nothing, and rewrite the table")
    options = parser.parse_args()
    if unknown := set(options.types) - set(every):
        parser.error(f"{min(unknown)} is not a causal or image-text model type of transformers")

    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    kept = {name: kept.get(name, {}) for name in every}
    names = [] if options.table else options.types or every
    worse = []
    if names:
        _warm_up(options.packages[-1])
    for name in names:
        passed = {package for package, result in kept[name].items() if result["status"] == "pass"}
        packages = [package for package in options.packages if not (options.failing and package in passed)]
        # Core AI gets the same export as a stateful package, so it cannot pass where that is refused.
        if packages == ["coreai"] and kept[name].get("stateful", {}).get("status") in ("refused", "untried"):
            continue
        if not packages:
            continue
        start, results = time.monotonic(), _run(name, argparse.Namespace(packages=packages, fp32=options.fp32))
        kept[name] |= results
        RESULTS.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(kept[key])}' for key in kept) + "\n}\n")
        for package, result in results.items():
            if result["status"] == "crash" or (package in passed and result["status"] != "pass"):
                worse.append(f"{name} ({package})")
        said = "; ".join(
            f"{package} {one['status']} {one.get('cause', '')}".strip() for package, one in results.items()
        )
        print(f"{name}: {said} ({time.monotonic() - start:.0f} s)", flush=True)
    print(table.write(kept))
    if worse:
        print(f"Crashed, or passed before and no longer: {', '.join(worse)}")
    return int(bool(worse))


if __name__ == "__main__":
    with noise.libraries(verbose=False):
        sys.exit(main())
