"""The gate, at its default limits, fails each way of damaging a package, and names the layer."""

import functools

import numpy as np
import pytest

import convert_cli
from convert_cli import tasks
from convert_cli.package.bundle import Bundle
from convert_cli.parity import judging, quantised_reference, reference, suite
from convert_cli.progress import silent
from convert_cli.settings import GateOptions, Settings
from convert_cli.source.model import Source
from tests.parity.damage import Copy

ATTENTION = "scaled_dot_product_attention"


def scaled(module, factor, share=1.0):
    return lambda package: package.scale(module, factor, share)


def swapped(first, second):
    return lambda package: package.swap(first, second)


def retyped(module, kind, other, number=0, keep=("x", "y")):
    return lambda package: package.retype(package.ops(kind, module)[number], other, keep)


def mask_dropped(layer):
    return lambda package: package.ops(ATTENTION, f"layers.{layer}")[0].inputs.pop("attn_mask")


def keys_as_values(layer):
    def mutate(package):
        (op,) = package.ops(ATTENTION, f"layers.{layer}")
        package.bind(op, "value", package.bound(op, "key"))

    return mutate


def write_lost(layer, number):
    """Attention sees this call's keys or values, and the next call does not."""

    def mutate(package):
        write = package.ops("write_state", f"layers.{layer}")[number]
        read = package.block.operations[list(package.block.operations).index(write) + 1]
        package.retype(read, "identity", keep=())
        read.inputs["x"].arguments.add(name=package.bound(write, "data"))
        package.block.operations.remove(write)

    return mutate


def constants(kinds, matches, change):
    def mutate(package):
        known = {value.name for value in package.package.function().body.constants}
        ops = [op for op in package.block.operations if op.type in kinds.split()]
        found = [(op, name) for op in ops for name in op.inputs if package.bound(op, name) in known]
        found = [(op, name, value) for op, name in found if matches(value := package.constant(op, name))]
        assert found
        for op, name, value in found:
            package.set(op, name, change(value).astype(value.dtype)[()])

    return mutate


def is_frequencies(value):
    return value.dtype == np.float32 and value.size > 4


def first_slot_forgotten(package):
    (op,) = package.ops("maximum")
    package.retype(op, "minimum")


# Each with the layer that must be named. None is a fault after the last layer.
WEIGHTS = {
    "query zeroed": (scaled("layers.0.self_attn.q_proj", 0), 0),
    "key negated": (scaled("layers.1.self_attn.k_proj", -1), 1),
    "half of a value zeroed": (scaled("layers.2.self_attn.v_proj", 0, 0.5), 2),
    "one output row in 16 zeroed": (scaled("layers.3.self_attn.o_proj", 0, 1 / 16), 3),
    "gate doubled": (scaled("layers.1.mlp.gate_proj", 2), 1),
    "gate up by a quarter": (scaled("layers.2.mlp.gate_proj", 1.25), 2),
    "down zeroed": (scaled("layers.3.mlp.down_proj", 0), 3),
    "a NaN": (scaled("layers.2.mlp.up_proj", np.nan, 0.1), 2),
    "gate and up swapped": (swapped("layers.1.mlp.gate_proj", "layers.1.mlp.up_proj"), 1),
    "key and value swapped": (swapped("layers.0.self_attn.k_proj", "layers.0.self_attn.v_proj"), 0),
    "two layers' outputs swapped": (swapped("layers.2.self_attn.o_proj", "layers.3.self_attn.o_proj"), 2),
    "a norm's gain up by a tenth": (scaled("layers.1.post_attention_layernorm", 1.1), 1),
    "half of a norm's gain halved": (scaled("layers.3.input_layernorm", 0.5, 0.5), 3),
    "two gains swapped": (swapped("layers.2.input_layernorm", "layers.2.post_attention_layernorm"), 2),
    "the embedding doubled": (scaled("embed_tokens", 2), 0),
    "the final gain up by a tenth": (scaled("model.norm", 1.1), None),
}
GRAPH = {
    "relu for the activation": (lambda p: p.retype(p.ops("gelu", "layers.1")[0], "relu"), 1),
    "silu for the activation": (lambda p: p.retype(p.ops("gelu", "layers.3")[0], "silu"), 3),
    "a sum for the gating product": (retyped("layers.2.mlp", "mul", "add"), 2),
    "a residual subtracted": (retyped("layers.1", "add", "sub", -1), 1),
    "a norm by the maximum": (
        retyped("layers.2.input_layernorm", "reduce_mean", "reduce_max", keep=("x", "axes", "keep_dims")),
        2,
    ),
    "no mask in a sliding layer": (mask_dropped(0), 0),
    "no mask in a full layer": (mask_dropped(3), 3),
    "keys for values": (keys_as_values(2), 2),
    "a window one shorter": (constants("sub", lambda x: x.shape == () and x == 8, lambda x: x - 1), 0),
    "a mask that hides too little": (
        constants("select mul add", lambda x: x.dtype == np.float16 and x.min() < -1e4, lambda x: x * 1e-4),
        0,
    ),
    "another rotary base": (constants("mul", is_frequencies, lambda x: x**1.1), 0),
    "rotary angles 2% off": (constants("mul", is_frequencies, lambda x: x * 1.02), 0),
    "a cosine for the sine": (retyped("", "sin", "cos"), 0),
    "a lost write of keys": (write_lost(1, 0), 1),
    "a lost write of values": (write_lost(2, 1), 2),
    "the first slot's flag lost": (first_slot_forgotten, 0),
}
MUTATIONS = WEIGHTS | GRAPH
ON_COMPRESSED = [
    *WEIGHTS,
    "silu for the activation",
    "a window one shorter",
    "rotary angles 2% off",
    "a lost write of keys",
]


@pytest.fixture(scope="module")
def judge(tiny):
    source = Source.open(str(tiny("gemma3_text")))
    plain = reference.run(source, suite.build(source, tasks.of(Settings(context=32))), silent)

    def check(path):
        bundle = Bundle.open(path)
        return judging.check(
            bundle, quantised_reference.added(plain, source, bundle, silent), GateOptions(), silent
        ).variants[0]

    return check


def assert_caught(name, package, judge):
    mutate, layer = MUTATIONS[name]
    mutate(package)
    variant = judge(package.save())
    assert (variant.verdict, variant.first_diverging_layer) == ("fail", layer)
    assert variant.advice and not any("from compression" in failure.reason for failure in variant.failures)
    return variant


@pytest.fixture(scope="module")
def good(converted):
    return functools.partial(converted, "gemma3_text", context=32)


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"weights": "int4", "calibration": "none"}], ids=str)
def test_the_undamaged_package_passes(options, good, judge, tmp_path):
    variant = judge(Copy(good(**options), tmp_path).save())
    assert (variant.verdict, variant.first_diverging_layer, variant.first_bad_op) == ("pass", None, None)


@pytest.mark.parametrize("name", MUTATIONS)
def test_damage(name, good, judge, tmp_path):
    variant = assert_caught(name, Copy(good(), tmp_path), judge)
    if name == "a NaN":
        assert (variant.first_bad_op.kind, variant.first_bad_op.module) == ("nan", "model.layers.2.mlp.up_proj")


@pytest.mark.parametrize("name", ON_COMPRESSED)
def test_damage_that_the_loss_from_compression_would_hide(name, good, judge, tmp_path):
    assert_caught(name, Copy(good(weights="int4", calibration="none"), tmp_path), judge)


def test_too_much_loss_is_told_from_a_fault_and_a_budget_is_named(tiny, cli):
    status, output, _ = cli(
        tiny("llama"), "--length", 16, "--weights", "int4", "--calibration", "none", "--max-kl", 0.004
    )
    output = " ".join(output.split())
    assert status == 1 and "from compression" in output and "should meet the limit" in output


def test_damage_to_rows_of_a_table_that_no_passage_uses(tiny, converted, tmp_path):
    package = Copy(converted("llama", length=8), tmp_path)
    package.stored("embed_tokens").reshape(320, 64)[230:] = 0
    (variant,) = convert_cli.verify(package.save(), model=tiny("llama")).variants
    assert {failure.probe for failure in variant.failures} == {"vocabulary"}
