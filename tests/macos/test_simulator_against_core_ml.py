"""The simulator and Core ML run the same saved packages on the same inputs."""

import sys
from itertools import pairwise

import numpy as np
import pytest
import torch

from convert_cli.package.reader import Package
from convert_cli.runtime import callers
from convert_cli.runtime.interface import Call
from convert_cli.runtime.selection import open_runtime

pytestmark = [
    pytest.mark.skipif(sys.platform != "darwin", reason="Core ML runs only on macOS"),
    pytest.mark.parametrize("units", ["cpu-only", "cpu-and-gpu"]),
    pytest.mark.parametrize("precision", ["fp32", "fp16"]),
    pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "gemma4_text"]),
]

# Four times the tiny models' sliding window.
TOKENS = 32
IDS = np.random.default_rng(0).integers(3, 320, TOKENS).tolist()
# The error in one position's logits, relative to their size. The runtimes may round at different places.
FP32_ERROR = 1e-4
FP16_ERROR = 3e-2


def assert_runtimes_agree(path, runs, units, limit):
    package = Package.open(path)
    simulated = torch.cat(list(open_runtime(package, "simulator").logits(runs)))
    real = torch.cat(list(open_runtime(package, "coreml", units).logits(runs)))
    assert real.shape == simulated.shape
    assert len(real) == sum(len(call.rows) for run in runs for call in run)
    errors = (simulated - real).norm(dim=-1) / real.norm(dim=-1)
    assert errors.max() <= limit, f"row {errors.argmax()} of {len(errors)} is the worst"


def test_a_fixed_length_package_under_each_padding(converted, kind, precision, units):
    spans = [range(TOKENS), range(12, TOKENS), range(12)]
    runs = [[Call(callers.fixed(IDS, [int(at in real) for at in range(TOKENS)]), real)] for real in spans]
    path = converted(kind, precision=precision, length=TOKENS)
    assert_runtimes_agree(path, runs, units, FP32_ERROR if precision == "fp32" else FP16_ERROR)


def test_a_stateful_package_to_the_end_of_its_context_under_each_caller(converted, kind, precision, units):
    # A prompt, a second chunk, then single tokens.
    spans = list(pairwise([0, 12, *range(20, TOKENS + 1)]))
    runs = [
        [Call(callers.stateful(caller, IDS[start:stop], start), range(stop - start)) for start, stop in spans]
        for caller in ("apple", "swift")
    ]
    # States are fp16 at either precision.
    assert_runtimes_agree(converted(kind, precision=precision, context=TOKENS), runs, units, FP16_ERROR)
