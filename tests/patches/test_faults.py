"""One small program for each kind of fault in coremltools. Each is right with the patches and not without them."""

import math

import pytest
import torch
import torch.nn.functional as F

from conformance.aten import trial
from conformance.aten.sample import Sample, close, precise
from conformance.aten.trial import Verdict
from coreml_patches import mil_passes

generator = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=generator)


X, Y = normal(3, 4), normal(3, 4)
IMAGE, KERNEL = normal(1, 2, 5, 5), normal(2, 2, 3, 3)
QUERY, SHARED = normal(1, 4, 5, 8), normal(1, 2, 5, 8)
SQUARE, VECTOR, GAINS = normal(4, 4), normal(4), normal(2, 1, 1)
INTS = torch.tensor([0, 1, -2, 3, -6, 70_001], dtype=torch.int32)
OTHERS = torch.tensor([1, -1, 4, 6, -3, 9], dtype=torch.int32)
SPECIAL = torch.tensor([math.inf, math.nan, 1.0, -math.inf])
KEEP = torch.tensor([False, False, True, True])


def in_place(a, b):
    mask = a > 1
    mask |= b > 1
    mask &= a != 3
    mask ^= b < 0
    return mask


def case(function, *inputs, judge=close):
    return Sample(function, inputs, judge)


OPS = {
    "or": case(lambda a, b: (a > 1) | (b > 1), INTS, OTHERS),
    "masks updated in place": case(in_place, INTS, OTHERS),
    "new_ones keeps its dtype": case(lambda a: a.new_ones(a.shape, dtype=torch.bool) & (a > 1), INTS),
    "a bool mask and an integer one": case(lambda a, b: (a > 0) & b, INTS, OTHERS),
    "bitwise ops on negative integers": case(lambda a, b: (a | b, a & b, a ^ b, ~a), INTS, OTHERS),
    "where with scalars": case(lambda x: (torch.where(x > 0, x, -2.0), torch.where(x > 0, 1, 2)), X),
    "alias": case(lambda x: torch.ops.aten.alias(x) + 1, X),
    "diff": case(lambda a: torch.diff(a, prepend=a[:1] - 1), INTS),
    "alpha": case(lambda x, y: (torch.add(x, y, alpha=3), torch.sub(x, y, alpha=2), torch.rsub(x, y, alpha=4)), X, Y),
    "hidden epsilons": case(lambda x: (x.reciprocal(), x.rsqrt()), X.abs() * 1e-12, judge=precise),
    "small arguments": case(lambda x: (x.expm1(), x.log1p(), x.asinh()), X * 1e-9, judge=precise),
    "gelu's approximation": case(lambda x: F.gelu(x, approximate="tanh"), X, judge=precise),
    "elu's scales": case(lambda x: torch.ops.aten.elu(x, 0.5, 2, 3), X),
    "any of fractions": case(lambda x: x.any(1), X / 100),
    "triu of -inf": case(lambda x: (x * 0 - math.inf).triu(1), X),
    "diagonal": case(lambda x: x.diagonal(1), X),
    "log_softmax far from the maximum": case(lambda x: (x * 100).log_softmax(-1), X),
    "cumsum on a negative axis": case(lambda x: x.cumsum(-2), QUERY),
    "index_copy": case(lambda x, i: x.index_copy(1, i.long(), x[:, :2] * 2), X, torch.tensor([3, 1]).int()),
    "integer division": case(lambda a, b: (a.div(b, rounding_mode="trunc"), a.fmod(b), a % b), INTS, OTHERS),
    "narrow integers wrap": case(lambda a: (a.to(torch.uint8) * 100).int(), INTS),
    "padding of large integers": case(lambda a: F.pad(a * 257, (1, -1), value=7), INTS.flip(0)),
    "a bf16 input": case(lambda x: x.float() + 1, X.bfloat16()),
    "a bf16 constant": case(lambda x, gain=VECTOR.bfloat16(): x * gain, X),  # noqa: B008
    "grouped queries": case(
        lambda q, kv: F.scaled_dot_product_attention(q, kv, kv, is_causal=True, enable_gqa=True), QUERY, SHARED
    ),
    "attention with a scale and a blind row": case(
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask > 0, scale=0.1), QUERY, torch.ones(5, 5).tril(-1)
    ),
    "pooling indices": case(lambda x: F.max_pool2d(x, 2, ceil_mode=True, return_indices=True), IMAGE),
    "a computed, dilated kernel": case(lambda x, w: F.conv2d(x, w, dilation=2), IMAGE, KERNEL),
    "a stable sort": case(lambda a: (a % 3).sort(stable=True, descending=True), torch.arange(40).int()),
    "a filter in the frequency domain": case(
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x).conj()), X
    ),
    "running extremes": case(
        lambda x, a: (*x.cummax(0), *x.cummin(-1), *(a % 3).cummax(0), *(a % 3).cummin(0)), SPECIAL.repeat(5, 2), INTS
    ),
    "windows": case(lambda x: (x.unfold(2, 3, 2), x.unfold(-1, 2, 3)), QUERY),
    "a power of bools": case(lambda a: ((a > 1) ** True, (a > 1) ** False), INTS),
    "as_strided of a view": case(lambda x: x.T[1:].as_strided([2, 3], [3, 2]), X),
}

PASSES = {
    "root of a square": case(lambda x: x.pow(2).sqrt(), X),
    "scale and shift": case(lambda x: x * GAINS + GAINS * 0, IMAGE, judge=lambda _, a, b: torch.equal(a[0], b[0])),
    "a constant mask over inf and NaN": case(lambda x: torch.where(KEEP, x, -math.inf), SPECIAL),
    "a product taken from a bias": case(lambda x, w=normal(4, 4): VECTOR - x @ w, X),  # noqa: B008
    "a weight on the left": case(lambda x, w=normal(4, 4): w @ x + VECTOR, SQUARE),  # noqa: B008
    "a bias of higher rank": case(lambda x: F.linear(x, SQUARE) + VECTOR[None, None], X),
    "nearly a mean": case(lambda x: x.sum(1) * 0.2500009, X, judge=lambda _, a, b: torch.equal(a[0], b[0])),
    "a convolution as a divisor": case(lambda x: torch.div(GAINS, F.conv2d(x, KERNEL)), IMAGE),
    "a subtracted constant used twice": case(lambda x: (F.conv2d(x, KERNEL) - GAINS, x + GAINS), IMAGE),
    "a bias after a computed kernel": case(lambda x, w: F.conv2d(x, w).transpose(1, 3) + 1, IMAGE, KERNEL),
    "integers reflected by hand": case(lambda a: torch.cat([a[1:2], a, a[-2:-1]]), INTS),
    "an integer maximum": case(lambda a: torch.maximum(a * 0, a), INTS),
    "a fraction through int to bool": case(lambda x: x.int().bool(), X / 10),
    "nearly gelu": case(lambda x: ((x * 0.7077).erf() + 1) * 0.5 * x, X, judge=precise),
    "floor of a quotient": case(lambda x: (x / 41).floor(), torch.tensor([41.0, 82.0])),
    "constants that are close": case(
        lambda x, a=torch.zeros(200), b=F.pad(torch.zeros(199), (0, 1), value=1e-13): (x * a, x * b),  # noqa: B008
        normal(200),
        judge=precise,
    ),
}


def outcomes(samples, **options):
    return dict(zip(samples, trial.run(list(samples.values()), **options), strict=True))


@pytest.fixture(scope="module")
def patched():
    return outcomes(OPS | PASSES)


@pytest.mark.parametrize("name", OPS | PASSES)
def test_gives_pytorchs_result(patched, name):
    assert patched[name].verdict == Verdict.PASSED, patched[name].reason


def test_scans_and_windows_take_any_size():
    found = trial.run([OPS["running extremes"], OPS["windows"]], dynamic=True)
    assert found == [trial.Outcome(Verdict.PASSED, resized=True)] * 2


def test_an_input_whose_size_follows_from_anothers():
    sample = case(lambda x, y: x.repeat(2) + y, VECTOR, normal(8))
    assert trial.run([sample], dynamic=True) == [trial.Outcome(Verdict.PASSED, resized=True)]


def test_a_stride_that_is_a_product_of_sizes():
    sample = case(lambda x: x + torch.ops.aten.sym_stride.int(x, 0), normal(3, 4, 2))
    assert trial.run([sample], dynamic=True) == [trial.Outcome(Verdict.PASSED, resized=True)]


def test_stock_coremltools_gets_none_of_the_ops_right():
    stock = outcomes(OPS, converter=trial.STOCK)
    assert [name for name, outcome in stock.items() if outcome.verdict not in (Verdict.WRONG, Verdict.FAILED)] == []


def test_each_pass_goes_wrong_without_its_repair(monkeypatch):
    monkeypatch.setattr(mil_passes, "REPLACEMENTS", [])
    unrepaired = outcomes(PASSES)
    assert [
        name for name, outcome in unrepaired.items() if outcome.verdict not in (Verdict.WRONG, Verdict.FAILED)
    ] == []


def test_a_size_that_is_both_a_tensor_and_part_of_a_shape(monkeypatch):
    def function(x):
        size = x.shape[0] + 1
        return torch.full([1], size), torch.zeros(size, 2)

    assert trial.run([case(function, X)], dynamic=True)[0].resized
    monkeypatch.setattr(mil_passes, "REPLACEMENTS", [])
    assert trial.run([case(function, X)], dynamic=True)[0].verdict == Verdict.FAILED
