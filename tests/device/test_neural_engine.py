"""What is reported to keep a package's ops off the Neural Engine."""

import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb

from convert_cli.device.neural_engine import obstacles
from convert_cli.package.bundle import Bundle
from tests.runtime.building import build, random, state, tensor


def scaled(x, *blocks):
    weight = mb.constexpr_blockwise_shift_scale(data=np.ones((8, 64), np.int8), scale=random(*blocks))
    return mb.linear(x=x, weight=weight)


@pytest.mark.parametrize(
    ("function", "spec", "expected"),
    [
        (lambda x: mb.sin(x=x), tensor(4, dtype="fp32"), {"fp32": {"sin": 1}}),
        (lambda x: mb.gather(x=random(9, 4), indices=x), tensor(2, dtype="int32"), {"lookups": {"gather": 1}}),
        (lambda x: mb.add(x=x, y=1), tensor(2, dtype="int32"), {"integers": {"add": 1}}),
        (
            lambda x: mb.select(cond=mb.less(x=x, y=x), a=x, b=x),
            tensor(4),
            {"integers": {"less": 1}, "selections": {"select": 1}},
        ),
        (lambda x: mb.cumsum(x=x), tensor(4), {"running sums": {"cumsum": 1}}),
        (lambda x: mb.matmul(x=x, y=x), tensor(2, 2, 2, 2, 2), {"products of rank 5": {"matmul": 1}}),
        (lambda x: mb.abs(x=x), tensor(16385), {"an axis past 16,384": {"abs": 1}}),
        (lambda x: scaled(x, 8, 2), tensor(1, 64), {"weights scaled by block": {"linear": 1}}),
        (lambda x: scaled(x, 8, 1), tensor(1, 64), {}),
        (lambda x: mb.reshape(x=x, shape=[2, -1]), tensor(16384), {}),
    ],
)
def test_each_rule_for_an_op(function, spec, expected, tmp_path):
    found = obstacles(Bundle.open(build(tmp_path, function, [spec])))
    assert (found.general, found.ops) == ((), {"main": expected})


def test_three_states_are_too_many(tmp_path):
    def two(x, a, b):
        return mb.add(x=mb.add(x=x, y=mb.read_state(input=a)), y=mb.read_state(input=b))

    def three(x, a, b, c):
        return mb.add(x=two(x, a, b), y=mb.read_state(input=c))

    def general(function, count):
        return obstacles(
            Bundle.open(build(tmp_path, function, [tensor(32), *(state(32) for _ in range(count))]))
        ).general

    assert general(two, 2) == ()
    assert "3 states" in general(three, 3)[0]


def test_a_flexible_package_gets_one_line(converted):
    found = obstacles(Bundle.open(converted("gemma4_text", context=64)))
    assert len(found.general) == 1 and "--static" in found.general[0] and not found.ops
