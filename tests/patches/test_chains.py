"""Random chains of ops, in which lowerings meet each other and coremltools' passes."""

import random

import coremltools as ct
import pytest
import torch
import torch.nn.functional as F

from conformance.aten import trial
from conformance.aten.sample import Sample
from conformance.aten.trial import Verdict
from coreml_patches import applied, prepare

LENGTH = 6


def quarters(draw, *shape):
    """Multiples of 1/4 add and multiply exactly, so a rounding error cannot tip a later comparison or floor."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(draw.getrandbits(32))) / 4


def link(draw, x):
    """A function that may suit `x`, of the latest value and the chain's input."""
    axis, other = (draw.randrange(-x.dim(), x.dim()) if x.dim() else 0 for _ in range(2))
    number, keep = draw.choice([-2, -1, 0, 1, 3, 0.5, -0.25, True]), draw.random() < 0.5
    width, dtype = x.shape[-1] if x.dim() else 1, draw.choice([torch.float32, torch.int32, torch.bool])
    order = draw.sample(range(x.dim()), x.dim())
    constant = quarters(draw, *(size if draw.random() < 0.4 else 1 for size in x.shape[draw.randint(0, x.dim()) :]))
    weight, bias, index = quarters(draw, width, width), quarters(draw, width), torch.tensor([1, 0, -1])
    binary = draw.choice([torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.lt, torch.eq])
    unary = draw.choice([torch.abs, torch.neg, torch.relu, torch.floor, torch.round, torch.sign, torch.logical_not])
    return draw.choice(
        [
            lambda x, first: unary(x),
            lambda x, first: binary(x, number),
            lambda x, first: binary(x, constant),
            lambda x, first: binary(constant, x),
            lambda x, first: binary(x, first),
            lambda x, first: binary(x, x.transpose(axis, other).transpose(other, axis)),
            lambda x, first: x.to(dtype),
            lambda x, first: x % 3,
            lambda x, first: x.div(-2, rounding_mode="floor" if keep else "trunc"),
            lambda x, first: x ^ (x > 0),
            lambda x, first: x.clamp(-1, 2.5),
            lambda x, first: torch.where(constant > 0, x, number),
            lambda x, first: x.permute(order),
            lambda x, first: x.transpose(axis, other),
            lambda x, first: x.unsqueeze(axis),
            lambda x, first: x.squeeze(axis),
            lambda x, first: x.flatten(min(axis, other), max(axis, other)),
            lambda x, first: x.expand(2, *x.shape),
            lambda x, first: x.flip(axis),
            lambda x, first: x.roll(1, axis),
            lambda x, first: x.select(axis, -1),
            lambda x, first: x[..., 1:] if keep else x[::2],
            lambda x, first: x[..., index],
            lambda x, first: torch.cat([x, x.flip(other)], axis),
            lambda x, first: torch.stack([x, x * 2], axis),
            lambda x, first: torch.cat([x[..., 1:2], x, x[..., -2:-1]], -1),
            lambda x, first: F.pad(x, (1, 2), value=int(keep)),
            lambda x, first: x.sum(axis, keep),
            lambda x, first: x.amax(axis, keep),
            lambda x, first: x.argmin(axis, keep),
            lambda x, first: x.cumsum(axis),
            lambda x, first: x.sort(axis).values,
            lambda x, first: x.tril(),
            lambda x, first: x @ weight,
            lambda x, first: F.linear(x, weight, bias),
        ]
    )


def chain(seed):
    draw = random.Random(seed)
    first = x = quarters(draw, *(draw.randint(2, 4) for _ in range(draw.randint(1, 4))))
    links = []
    while len(links) < LENGTH:
        step = link(draw, x)
        try:
            result = step(x, first)
        except (RuntimeError, TypeError, IndexError):
            continue
        if result.dim() <= 5 and 0 < result.numel() < 2000:
            links.append(step)
            x = result

    def function(first):
        values = [first]
        for step in links:
            values.append(step(values[-1], first))
        # An output in the middle shows a pass that fuses a value away while it is still needed.
        return values[-1], values[LENGTH // 2] if seed % 2 else None

    return Sample(function, (first,), label=f"seed {seed}")


@pytest.mark.parametrize(
    ("seeds", "dynamic", "target"),
    [(range(16), False, "iOS16"), (range(16, 32), False, "iOS26"), (range(32, 40), True, "iOS18")],
)
def test_random_chains_give_pytorchs_result(seeds, dynamic, target):
    samples = [chain(seed) for seed in seeds]
    outcomes = trial.run(samples, dynamic, trial.Converter(prepare, applied, ct.target[target]))
    assert {str(s): o for s, o in zip(samples, outcomes, strict=True) if o.verdict != Verdict.PASSED} == {}
