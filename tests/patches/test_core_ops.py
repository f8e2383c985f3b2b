"""A few cases of `python -m conformance.aten`, and the checks that it can fail."""

import pytest
import torch
from coremltools.converters.mil import Builder as mb

from conformance.aten import catalogue, page, sweep, trial
from conformance.aten.sample import Sample
from conformance.aten.trial import Outcome, Verdict
from coreml_patches import Inexpressible
from coreml_patches.errors import Limit
from coreml_patches.registry import LOWERINGS

aten = torch.ops.aten

# At least one for each family of lowerings and of decompositions.
QUICK = [
    "_embedding_bag", "_fft_c2r", "_pdist_forward", "addmm", "argmax", "as_strided", "atan2", "avg_pool2d_backward",
    "bitwise_xor.Tensor", "convolution_backward", "div.Tensor_mode", "gather", "index_put", "masked_scatter",
    "native_dropout", "native_layer_norm", "rand", "randperm", "scatter_add", "slice_scatter", "sym_stride.int", "topk",
]  # fmt: skip


def test_there_are_193_core_ops():
    assert len(catalogue.core_ops()) == 193


@pytest.mark.sweep
def test_a_sample_of_each_family_is_right():
    cases = [case for op in QUICK for case in sweep.cases_of(op)[:2]]
    outcomes = sweep.run(cases, trial.PATCHED)
    assert {str(case): outcome for case, outcome in outcomes.items() if outcome.verdict != Verdict.PASSED} == {}


def refuse(node, x):
    raise Inexpressible(Limit.RANK, "made up")


@pytest.mark.parametrize(
    ("lowering", "verdict"),
    [
        (lambda node, x: mb.mul(x=x, y=-1.001), Verdict.WRONG),
        (lambda node, x: mb.reshape(x=mb.mul(x=x, y=-1.0), shape=[-1]), Verdict.WRONG),
        # Right only at the example's size.
        (lambda node, x: mb.slice_by_size(x=mb.mul(x=x, y=-1.0), begin=[0, 0], size=[2, 3]), Verdict.WRONG),
        (refuse, Verdict.FAILED),
    ],
)
def test_a_faulty_lowering_does_not_pass(monkeypatch, lowering, verdict):
    monkeypatch.setitem(LOWERINGS, aten.neg.default, lowering)
    (outcome,) = trial.run([Sample(torch.neg, (torch.arange(6.0).view(2, 3),))], dynamic=True)
    assert outcome.verdict == verdict


def test_the_page_counts_only_what_core_ml_can_express():
    cases = [sweep.Case("abs", number, False, None) for number in range(3)]
    passed, wrong, refused = (
        Outcome(Verdict.PASSED),
        Outcome(Verdict.WRONG),
        Outcome(Verdict.REFUSED, "an empty tensor"),
    )
    ours, stock = (dict(zip(cases, side, strict=True)) for side in ([passed, passed, refused], [passed, wrong, wrong]))
    text = page.render(ours, stock, 3, "command", "iOS18")
    assert "| right | 2 (100.0%) | 1 (50.0%) |" in text
    assert "| refused | an empty tensor | 1 |" in text
    assert "| `abs` | coremltools | 2 | 1 |  | 1 | 1 |  |" in text
