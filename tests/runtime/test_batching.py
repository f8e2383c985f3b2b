"""Calls that the simulator runs as a batch give the same logits as calls that it runs one by one."""

from collections import Counter

import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb

from convert_cli import tasks
from convert_cli.calls import Call, NonFinite
from convert_cli.package.blob_reader import Blob
from convert_cli.package.bundle import Bundle
from convert_cli.package.reader import Package
from convert_cli.runtime import caller
from convert_cli.simulator import batched_function, batching, binding, constants
from convert_cli.simulator.simulator import Simulator
from convert_cli.simulator.states import State
from tests.runtime.building import VOCABULARY, WIDTH, build, build_decoder, decoder_feed, random, tensor

RUNS = [
    [Call(decoder_feed(0, 20), [0, 19]), Call(decoder_feed(20, 6), []), Call(decoder_feed(26, 1), [0])],
    [],
    [Call(decoder_feed(0, 5, seed=1), range(5)), Call(decoder_feed(5, 3, seed=1), [2, 0])],
]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return Package.open(build_decoder(tmp_path_factory.mktemp("decoder")))


def predicted(package, runs):
    rows = []
    for calls in runs:
        session = Simulator(package).start()
        rows += [session.predict(call.feed)["logits"][0, list(call.rows)] for call in calls]
    return np.concatenate(rows)


def assert_same_but_for_summation_order(result, expected):
    """A sum in another order now and then rounds to the next fp16."""
    np.testing.assert_allclose(result, expected, atol=0.01, rtol=0)
    assert (np.asarray(result) == expected).mean() > 0.9


@pytest.mark.parametrize("group_tokens", [4096, 22, 1])
def test_logits_are_those_of_predict(decoder, monkeypatch, group_tokens):
    monkeypatch.setattr(batching, "GROUP_TOKENS", group_tokens)
    monkeypatch.setattr(batched_function, "HEAD_ELEMENTS", 4 * VOCABULARY)
    monkeypatch.setattr(batched_function, "PIECE_ELEMENTS", 3 * VOCABULARY)
    pieces = list(Simulator(decoder).output_rows(RUNS))
    assert [(len(piece), piece.dtype) for piece in pieces] == [(rows, torch.float32) for rows in (3, 1, 3, 1, 2)]
    assert_same_but_for_summation_order(torch.cat(pieces), predicted(decoder, RUNS))


def test_wide_products_take_fewer_tokens_at_once(converted, monkeypatch):
    package, sizes, run_product = Package.open(converted("mixtral")), [], batched_function._run_shared_product

    def spy(product, batch, observe):
        run_product(product, batch, observe)
        sizes.append(sum(pending.frame[product.op.outputs[0]].numel() for pending in batch))

    monkeypatch.setattr(batched_function, "_run_shared_product", spy)
    runs = [[Call(decoder_feed(0, 9, seed), [8])] for seed in range(8)]
    expected, most = torch.cat(list(Simulator(package).output_rows(runs))), max(sizes) // 3
    sizes.clear()
    monkeypatch.setattr(batching, "GROUP_ELEMENTS", most)
    torch.testing.assert_close(torch.cat(list(Simulator(package).output_rows(runs))), expected, atol=0.02, rtol=0)
    assert max(sizes) <= most


def test_only_so_many_runs_hold_their_states_at_once(converted, monkeypatch):
    bundle = Bundle.open(converted("llama", static=True, context=128))
    package, held, counts, read = caller.in_program(bundle.whole), set(), [], State.read
    state_bytes = sum(value.type.bytes for value in package.function().body.inputs if value.type.kind == "state")
    settings = bundle.metadata.settings
    runs = [
        [tasks.of(settings).call("static", [5, 6, first], 0, [2]), tasks.of(settings).call("static", [9], 3, [0])]
        for first in range(7)
    ]
    expected = torch.cat(list(Simulator(package).output_rows(runs)))

    def spy(state):
        held.add(state)
        counts.append(sum(other._tensor.nbytes for other in held if other._tensor is not None))
        return read(state)

    monkeypatch.setattr(State, "read", spy)
    monkeypatch.setattr(batching, "WAITING_BYTES", 2 * state_bytes)
    torch.testing.assert_close(torch.cat(list(Simulator(package).output_rows(runs))), expected, atol=0.02, rtol=0)
    assert max(counts) == 2 * state_bytes


def test_each_weight_is_read_once_and_the_head_sees_only_wanted_rows(decoder, monkeypatch):
    monkeypatch.setattr(constants, "_SMALL", WIDTH)
    reads, shapes = Counter(), {}
    read, store = Blob.elements, binding.BoundOp.store
    monkeypatch.setattr(Blob, "elements", lambda blob, *span: reads.update({blob: span[1]}) or read(blob, *span))

    def spy(step, frame, result):
        shapes[step.op.outputs[0].name] = result.shape
        store(step, frame, result)

    monkeypatch.setattr(binding.BoundOp, "store", spy)
    list(Simulator(decoder).output_rows(RUNS))
    weights = [op.inputs["weight"][0].data for op in decoder.function().body.ops if op.type == "linear"]
    assert [reads[weight] for weight in weights] == [weight.type.count for weight in weights]
    table = next(blob for blob in reads if blob.type.shape == (VOCABULARY, WIDTH))
    assert reads[table] <= 35 * WIDTH
    assert shapes["head_0"] == (1, 10, VOCABULARY // 2)


def test_watchers_see_every_call_before_the_first_piece(decoder, monkeypatch):
    monkeypatch.setattr(batching, "GROUP_TOKENS", 22)
    seen, fractions = {"layer_1": {}, "logits": {}}, []
    watchers = {name: lambda run, call, x, name=name: seen[name].update({(run, call): x}) for name in seen}
    pieces = Simulator(decoder).output_rows(RUNS, watchers, fractions.append)
    piece = next(pieces)
    lengths = {(0, 0): 20, (0, 1): 6, (0, 2): 1, (2, 0): 5, (2, 1): 3}
    assert {key: x.shape for key, x in seen["layer_1"].items()} == {key: (1, n, WIDTH) for key, n in lengths.items()}
    assert torch.equal(piece[1], seen["logits"][0, 0][0, 19].float())
    list(pieces)
    assert fractions == sorted(fractions)
    assert fractions[0] < 0.2
    assert fractions[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: mb.cumsum(x=y, axis=1, name="logits"),
        lambda y: mb.add(x=y, y=random(1, 4, 8), name="logits"),
        lambda y: mb.sub(x=y, y=mb.reduce_mean(x=y, axes=[1], keep_dims=True), name="logits"),
        lambda y: mb.concat(values=[y, y], axis=1, name="logits"),
    ],
    ids=["a scan over tokens", "a constant per token", "a mean over tokens", "more rows than tokens"],
)
def test_a_tail_that_mixes_tokens_is_run_whole(tmp_path, tail):
    package = Package.open(build(tmp_path, lambda x: tail(mb.linear(x=x, weight=random(8, 8))), [tensor(1, 4, 8)]))
    runs = [[Call({"x": random(1, 4, 8, seed=seed)}, [3, 1])] for seed in (1, 2)]
    assert_same_but_for_summation_order(torch.cat(list(Simulator(package).output_rows(runs))), predicted(package, runs))


def test_no_wanted_rows_give_no_pieces(decoder):
    assert list(Simulator(decoder).output_rows([[Call(decoder_feed(0, 2), [])]])) == []


class TestFirstNonFinite:
    def test_infinities_in_the_mask_are_not_a_fault(self, decoder):
        assert Simulator(decoder).first_non_finite(RUNS) is None

    def test_nor_are_those_that_a_select_puts_in(self, tmp_path):
        def function(x):
            hidden = mb.select(cond=mb.greater(x=x, y=np.float16(0)), a=x, b=np.float16(-np.inf))
            return mb.softmax(x=hidden, name="logits")

        simulator = Simulator(Package.open(build(tmp_path, function, [tensor(1, 1, 2)])))
        assert simulator.first_non_finite([[Call({"x": np.array([[[1.0, -1.0]]])}, [0])]]) is None

    def test_an_overflow_in_the_head_is_found_though_the_soft_cap_hides_it(self, tmp_path):
        package = Package.open(build_decoder(tmp_path, head_scale=1e4))
        assert np.isfinite(predicted(package, RUNS)).all()
        assert Simulator(package).first_non_finite(RUNS[1:]) == NonFinite(1, "linear", "head_0", False)

    @pytest.mark.parametrize(
        ("value", "expected"), [(300, NonFinite(1, "square", "big", False)), (np.inf, NonFinite(1, "sub", "gap", True))]
    )
    def test_the_op_that_made_it_is_named(self, tmp_path, value, expected):
        def function(x):
            big = mb.square(x=x, name="big")
            return mb.linear(x=mb.sub(x=big, y=big, name="gap"), weight=random(2, 1), name="logits")

        simulator = Simulator(Package.open(build(tmp_path, function, [tensor(1, 1, 1)])))
        runs = [[Call({"x": np.full((1, 1, 1), x)}, [0])] for x in (1, value)]
        assert simulator.first_non_finite(runs) == expected


def test_a_head_of_fixed_length_takes_any_number_of_rows(tmp_path):
    def function(x):
        return mb.tanh(x=mb.linear(x=x, weight=random(5, 8)), name="logits")

    package = Package.open(build(tmp_path, function, [tensor(1, 4, 8)]))
    runs = [[Call({"x": random(1, 4, 8, seed=seed)}, [0, 2, 3])] for seed in (1, 2)]
    assert_same_but_for_summation_order(torch.cat(list(Simulator(package).output_rows(runs))), predicted(package, runs))
