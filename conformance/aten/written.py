"""Our own samples: for ops that PyTorch's do not reach, and for the values and arguments that they leave out."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from torch._ops import OpOverload

from conformance.aten.recorded import DTYPES, Arguments
from conformance.aten.sample import Sample, uninitialised

aten = torch.ops.aten
inf, nan = math.inf, math.nan

_EDGES = {
    torch.float32: [
        0.0,
        -0.0,
        1e-20,
        -1e-6,
        0.1,
        0.5,
        -0.5,
        1.0,
        -1.0,
        1.5,
        2.5,
        -3.0,
        41.0,
        -70.0,
        1e12,
        inf,
        -inf,
        nan,
    ],
    torch.int32: [0, 1, -1, 2, -2, 7, -7, 255, -32_769, 70_000, 2**24 + 1, -(2**30) - 5, 2**31 - 1],
    torch.bool: [False, True],
}
_SCALARS = (True, 3, -2, 0.5, 41.0, -inf)

# A right sampler fails a test of its distribution about this often.
_FALSE_ALARM = 1e-9


def _values(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.testing.make_tensor(shape, dtype=dtype, device="cpu")


def _at_the_edges(op: OpOverload) -> Iterator[Arguments]:
    """Every pair of awkward operands, in every pair of dtypes."""
    required = [formal for formal in op._schema.arguments if not formal.has_default_value() and not formal.kwarg_only]
    if len(required) > 2:
        return
    edges = [torch.tensor(values, dtype=dtype) for dtype, values in _EDGES.items()]
    choices: list[Sequence[Any]] = [
        [values[:, None] if place else values for values in edges] if str(formal.type) == "Tensor" else _SCALARS
        for place, formal in enumerate(required)
    ]
    modes = [{"rounding_mode": mode} for mode in ("floor", "trunc")] if "mode" in op._overloadname else [{}]
    for operands, mode in itertools.product(itertools.product(*choices), modes):
        call = {formal.name: operand for formal, operand in zip(required, operands, strict=True)} | mode
        divisor = call.get("other")
        if (
            op.overloadpacket in (aten.div, aten.fmod, aten.remainder)
            and getattr(divisor, "dtype", None) == torch.int32
        ):
            call["other"] = divisor[divisor != 0][:, None]  # type: ignore[index]
        yield call


def _with_specials(*shape: int) -> Tensor:
    x = torch.randn(shape).round()
    x.view(-1)[torch.randperm(x.numel())[:6]] = torch.tensor([inf, -inf, nan, inf, -inf, -inf])
    return x


def _arguments(op: OpOverload) -> Iterator[tuple[Any, ...]]:
    x, special = torch.randn(3, 4, 5), _with_specials(3, 4, 5)
    rows, columns = torch.tensor([[2], [-1]]), torch.tensor([0, -2, 3])
    match op.overloadpacket.__name__:
        case "copy":
            for to, source, shape in itertools.product(DTYPES, DTYPES, [(3, 4), (4,), (3, 1), ()]):
                yield _values(to, 3, 4), _values(source, *shape)
        case "_native_batch_norm_legit_no_training":
            for shape, affine in itertools.product([(3, 4), (2, 4, 5), (2, 4, 3, 3), (2, 4, 2, 3, 2)], (True, False)):
                weight, bias = torch.randn(2, 4).unbind() if affine else (None, None)
                yield torch.randn(shape), weight, bias, torch.randn(4), torch.rand(4), 0.1, 1e-3
        case "index" | "index_put":
            positions = [[rows, columns], [None, rows, columns], [rows, None, columns], [None, None, columns]]
            masks = [[x[..., 0] > 0], [None, x[0] > 0], [x > 0]]
            for dtype, indices in itertools.product(DTYPES, [*positions, *masks, [torch.tensor(1)]]):
                data = _values(dtype, 3, 4, 5)
                if op is aten.index.Tensor:
                    yield data, indices
                else:
                    yield data, indices, _values(dtype, *aten.index(data, indices).shape[-1:]), False
                    yield data, indices, _values(dtype), True
        case "slice" | "slice_scatter":
            for bounds in [(-2, None, 1), (None, -1, 1), (-100, 100, 2), (1, 2**63 - 1, 3), (1, -1, 1), (0, 2, 1)]:
                source = [torch.randn(aten.slice(x, -1, *bounds).shape)] if op is aten.slice_scatter.default else []
                yield special, *source, -1, *bounds
        case "amax" | "amin" | "sum" | "mean" | "any":
            yield special, [-2] if op is not aten.any.dim else -2
            yield x / 100, [-1] if op is not aten.any.dim else -1
        case "argmax" | "argmin" | "max" | "min" | "cumsum" | "prod" | "sort":
            yield from ((special, dim) for dim in (-1, -2, -3))
        case "topk":
            yield special, 2, -2
        case "_softmax" | "_log_softmax":
            yield from ((values, -2, False) for values in (x * 100, x.masked_fill(x > 1, -inf)))
        case "cat":
            yield [_values(dtype, 2, 3) for dtype in DTYPES], -1
        case "clamp":
            yield from (
                (values, *bounds) for values in (special, x.int()) for bounds in [(-0.5, 0.5), (1, -1), (None, 0)]
            )
        case "elu":
            yield special, 0.5, 2.0, 3.0
        case "diagonal":
            yield special, -1, -1, 0
        case "max_pool2d_with_indices":
            yield special, [2, 2]
        case "avg_pool2d":
            yield from (
                (special, [2, 3], [2, 2], [1, 1], *flags) for flags in itertools.product((True, False), repeat=2)
            )
        case "_adaptive_avg_pool2d":
            yield special, [3, 2]
        case "col2im":
            yield torch.randn(12, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]
        case "constant_pad_nd":
            yield torch.tensor([[2**24 + 1, -5]]).int(), [1, 2], 2**24 + 3
        case "sym_numel" | "sym_is_contiguous" | "sym_storage_offset":
            yield from ((_values(dtype, 3, 4),) for dtype in DTYPES)
        case "sym_size" | "sym_stride":
            yield from ((_values(dtype, 3, 4, 2), dim) for dtype in DTYPES for dim in (0, 1, -1))


def calls_of(op: OpOverload) -> list[Arguments]:
    names = [formal.name for formal in op._schema.arguments if not formal.kwarg_only]
    calls = [dict(zip(names, arguments, strict=False)) for arguments in _arguments(op) if len(arguments) <= len(names)]
    if op is aten.atan2.out:
        calls += [{"self": torch.randn(3, 4), "other": _values(dtype, 4), "out": torch.zeros(3, 4)} for dtype in DTYPES]
    elif torch.Tag.pointwise in op.tags:
        calls += _at_the_edges(op)
    return [call for call in calls if _is_valid(op, call)]


def _is_valid(op: OpOverload, call: Arguments) -> bool:
    """The lists above ignore which dtypes and arguments each overload takes."""
    try:
        op(**call)
    except (RuntimeError, TypeError):
        return False
    return True


def _follows(distribution: str) -> Callable[..., bool]:
    def judge(inputs: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
        first, second = (draws.flatten().numpy() for draws in actual)
        fits = all(stats.kstest(draws, distribution).pvalue > _FALSE_ALARM for draws in (first, second))
        return fits and stats.pearsonr(first, second).pvalue > _FALSE_ALARM

    return judge


def _is_shuffled(inputs: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    order = torch.arange(len(actual[0]))
    unrelated = all(stats.spearmanr(actual[0], other).pvalue > _FALSE_ALARM for other in (order, actual[1]))
    return unrelated and all(torch.equal(draws.sort().values, order) for draws in actual)


def _drops(rate: float) -> Callable[..., bool]:
    def judge(inputs: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
        values, kept = actual
        scaled = torch.allclose(values, torch.where(kept, inputs[0] / (1 - rate), 0))
        return scaled and stats.binomtest(int(kept.sum()), kept.numel(), 1 - rate).pvalue > _FALSE_ALARM

    return judge


def programs(op: OpOverload) -> list[Sample]:
    """Samples that are more than one call: their sizes are computed, their input is a view, or they are random."""
    x, large = torch.randn(3, 4), torch.randn(60, 80)
    functions: list[Callable[[Tensor], Any]] = []
    match op.overloadpacket.__name__:
        case "rand" | "randn":
            judge = _follows("uniform" if op is aten.rand.default else "norm")
            return [Sample(lambda x: (op(x.shape), op(x.shape)), (large,), judge)]
        case "randperm":
            return [Sample(lambda x: (op(x.numel()), op(x.numel())), (large,), _is_shuffled)]
        case "native_dropout":
            training = [Sample(lambda x, p=p: op(x, p, True), (large,), _drops(p)) for p in (0.0, 0.25, 0.9, 1.0)]
            return [*training, Sample(lambda x: op(x, 0.5, False), (x,))]
        case "empty":
            return [Sample(lambda x: op(x.shape, dtype=torch.int32), (x,), uninitialised)]
        case "empty_strided":
            return [Sample(lambda x: op(x.shape, [1, x.shape[0]]), (x,), uninitialised)]
        case "full":
            functions = [lambda x: op(x.shape, True), lambda x: op([2, x.shape[1]], x.shape[0])]
            functions += [lambda x: op(x.shape, 2**40)]
        case "scalar_tensor":
            functions = [lambda x: op(x.shape[0] / 2)]
        case "arange":
            functions = [
                lambda x: op(-2, x.shape[1] * 3, 2),
                lambda x: op(x.shape[0], 0, -1),
                lambda x: op(0, x.shape[1], 0.5),
            ]
        case "view":
            functions = [lambda x: op(x, [x.shape[1], 1, x.shape[0]]), lambda x: op(x, [-1, x.shape[0]])]
        case "expand" | "repeat":
            functions = [lambda x: op(x[:1, :1], [2, x.shape[1], x.shape[0]])]
        case "slice":
            functions = [lambda x: op(x, 1, x.shape[0] - 2), lambda x: op(x, 1, -x.shape[0], x.shape[0])]
        case "select":
            functions = [lambda x: op(x, 1, x.shape[0] - 1), lambda x: op(x, 1, -x.shape[0])]
        case "split_with_sizes":
            functions = [lambda x: op(x, [1, x.shape[1] - 1], 1)]
        case "constant_pad_nd":
            functions = [lambda x: op(x, [x.shape[0], 7 - x.shape[1], -1, 1], 2.5)]
        case "topk":
            functions = [lambda x: op(x, x.shape[0])[0]]
        case "as_strided":
            functions = [lambda x: op(x.T[1:], [2, 3], [3, 2]), lambda x: op((x.T * 2)[1], [2, 2], [1, 4], 1)]
        case "sym_stride":
            functions = [lambda x: op(x.T, 1), lambda x: op(x[::2, 0], 0)]
        case "sym_storage_offset" | "sym_is_contiguous":
            functions = [lambda x: op(x[2:, 1]), lambda x: op(x.T)]
    return [Sample(function, (x,), label=f"program {number}") for number, function in enumerate(functions)]
