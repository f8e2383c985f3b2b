"""What one decoding step does on the device."""

from collections import Counter

import pytest

from benchmarks.decoding_step import count
from convert_cli.calls import Call
from convert_cli.package.bundle import Bundle
from convert_cli.package.reader import Package
from convert_cli.simulator.simulator import Simulator
from convert_cli.tasks import stateful


@pytest.mark.parametrize(("kind", "caches"), [("gemma4_text", 4), ("gemma2", 8)])
def test_each_cache_is_written_once_and_attention_reads_only_its_window_and_its_own_heads(kind, caches, converted):
    package = Package.open(converted(kind, context=64))
    ops = package.function().body.ops
    writes = Counter(op.inputs["input"][0].name for op in ops if op.type == "write_state")
    # The flag for position 0 lies among the keys.
    assert writes == {"keyCache": caches // 2 + 1, "valueCache": caches // 2} and writes.keys() == package.states.keys()

    shapes = []
    operands = [
        op.inputs["key" if "key" in op.inputs else "y"][0]
        for op in ops
        if op.type in ("matmul", "scaled_dot_product_attention")
    ]
    watchers = {value.name: lambda run, call, tensor: shapes.append((call, *tensor.shape[1:3])) for value in operands}
    run = [Call(stateful.feed("apple", range(50), 0), []), Call(stateful.feed("apple", [7], 50), [0])]
    list(Simulator(package).output_rows([run], watchers))
    assert {shape[1:] for shape in shapes if shape[0] == 1} == {(2, 8), (2, 51)}


def test_masks_and_rotary_tables_are_built_once_and_nothing_constant_is_computed(converted):
    ops = Package.open(converted("mistral", context=64)).function().body.ops
    kinds = Counter(op.type for op in ops)
    assert (kinds["cos"], kinds["sin"], kinds["less_equal"]) == (1, 1, 1)
    assert kinds["logical_and"] == 2  # The window, and position 0. Nothing is joined with a constant true.
    assert kinds["equal"] == 1  # The test for position 0: attention needs no guard against a mask of -inf.
    assert [op for op in ops if all(value.is_constant for value in op.uses())] == []
    first_linear = next(number for number, op in enumerate(ops) if op.type == "linear")
    assert {value.type.dtype for op in ops[first_linear:] for value in op.outputs} <= {"fp16", "int32"}


def test_a_causal_mask_takes_at_most_twelve_ops(converted):
    """Not counted are the sizes and the flag for position 0, which the positions need too."""
    ops = Package.open(converted("llama", context=64)).function().body.ops

    def ancestors(*values):
        return {op for value in values if value.producer for op in (value.producer, *ancestors(*value.producer.uses()))}

    mask = next(op.inputs["attn_mask"][0] for op in ops if op.type == "scaled_dot_product_attention")
    own = ancestors(mask) - ancestors(next(op.outputs[0] for op in ops if op.type == "cos"))
    assert len(own) <= 12 and "gather" not in {op.type for op in own}


def test_a_static_step_reads_the_same_at_any_position_and_a_sliding_layer_only_its_window(converted):
    """These models differ in their window alone, which is 8 of the 80 tokens."""
    full, sliding = (Bundle.open(converted(kind, context=80, static=True)) for kind in ("llama", "mistral"))
    assert count(full, 3) == count(full, 79)
    # Each of four layers has keys and values of 64 bytes a slot. A step reads them to append, and again to attend.
    saved, in_caches = count(full, 79)[1] - count(sliding, 79)[1], 4 * 2 * 64 * (80 - 8) * 2
    assert in_caches < saved < 1.2 * in_caches
    flexible = Bundle.open(converted("llama", context=64))
    assert count(flexible, 3)[1] < count(flexible, 63)[1] < count(full, 3)[1]
