"""The simulator and Core ML run the same saved packages on the same inputs."""

import sys
from itertools import pairwise

import numpy as np
import pytest
import torch

import convert_cli
from convert_cli import tasks
from convert_cli.calls import Call
from convert_cli.package.bundle import Bundle
from convert_cli.runtime.driver import open_bundle
from convert_cli.settings import GateOptions
from convert_cli.tasks import fixed, stateful

pytestmark = [
    pytest.mark.skipif(sys.platform != "darwin", reason="Core ML runs only on macOS"),
    pytest.mark.parametrize("units", ["cpu-only", "cpu-and-gpu"]),
]
each_precision = pytest.mark.parametrize("precision", ["fp32", "fp16"])
each_kind = pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "gemma4_text"])

# Four times the tiny models' sliding window.
TOKENS = 32
IDS = np.random.default_rng(0).integers(3, 320, TOKENS).tolist()
# The error in one position's logits, relative to their size. The runtimes may round at different places.
FP32_ERROR = 1e-4
FP16_ERROR = 3e-2


def assert_runtimes_agree(path, runs, units, limit):
    options = (GateOptions(runtime=name, compute_units=units) for name in ("simulator", "coreml"))
    simulated, real = (torch.cat(list(open_bundle(Bundle.open(path), one).output_rows(runs))) for one in options)
    assert real.shape == simulated.shape
    assert len(real) == sum(len(call.rows) for run in runs for call in run)
    errors = (simulated - real).norm(dim=-1) / real.norm(dim=-1)
    assert errors.max() <= limit, f"row {errors.argmax()} of {len(errors)} is the worst"


@each_precision
@each_kind
def test_a_fixed_length_package_under_each_padding(converted, kind, precision, units):
    spans = [range(TOKENS), range(12, TOKENS), range(12)]
    runs = [[Call(fixed.feed(IDS, [int(at in real) for at in range(TOKENS)]), real)] for real in spans]
    path = converted(kind, precision=precision, length=TOKENS)
    assert_runtimes_agree(path, runs, units, FP32_ERROR if precision == "fp32" else FP16_ERROR)


@each_precision
@each_kind
def test_a_stateful_package_to_the_end_of_its_context_under_each_caller(converted, kind, precision, units):
    # A prompt, a second chunk, then single tokens.
    spans = list(pairwise([0, 12, *range(20, TOKENS + 1)]))
    runs = [
        [Call(stateful.feed(caller, IDS[start:stop], start), range(stop - start)) for start, stop in spans]
        for caller in ("apple", "swift")
    ]
    # States are fp16 at either precision.
    assert_runtimes_agree(converted(kind, precision=precision, context=TOKENS), runs, units, FP16_ERROR)


# A mixture uses all its experts here, so that no rounding can send a token to another one.
FORMS = {
    "static": ("llama", {}, {"static": True}),
    "static Gemma 4": ("gemma4_text", {}, {"static": True}),
    "split": ("gemma4_text", {}, {"max_size": "160kB"}),
    "split and static": ("llama", {}, {"static": True, "max_size": "200kB"}),
    "split and static Gemma 4": (
        "gemma4_text",
        {"head_dim": 256, "global_head_dim": 512},
        {"static": True, "max_size": "1MB"},
    ),
    "int8": ("llama", {}, {"weights": "int8", "calibration": "none"}),
    "int4": ("llama", {}, {"weights": "int4", "calibration": "none"}),
    "static palettes": ("llama", {}, {"static": True, "weights": "lut6", "calibration": "none"}),
    "mixture": ("mixtral", {"num_experts_per_tok": 4}, {}),
    "static mixture": ("mixtral", {"num_experts_per_tok": 4}, {"static": True}),
    "convolution hybrid": ("lfm2", {}, {}),
    "recurrent hybrid": ("qwen3_5_text", {}, {}),
    "no attention": ("mamba2", {}, {}),
    "heads of 512": ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_other_form(form, units, tiny, tmp_path):
    kind, changes, options = FORMS[form]
    output = tmp_path / ("split" if "max_size" in options else "a.mlpackage")
    done = convert_cli.convert(tiny(kind, **changes), output=output, context=TOKENS, verify=False, **options)
    spans = pairwise([0, 12, *range(20, TOKENS + 1)])
    run = [tasks.of(done.settings).call("swift", IDS[start:stop], start, range(stop - start)) for start, stop in spans]
    for choice in (units, "cpu-and-ne") if done.settings.static and units == "cpu-only" else (units,):
        assert_runtimes_agree(done.path, [run], choice, FP16_ERROR)
