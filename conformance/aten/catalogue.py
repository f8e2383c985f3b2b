"""The core ops, and the samples of each."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from conformance.aten import recorded, written
from conformance.aten.sample import Judge, Sample, close, describe, precise, uninitialised

aten = torch.ops.aten

_RANDOM = (aten.rand, aten.randn, aten.randperm, aten.native_dropout)
_TRANSFORMS = (aten._fft_c2r, aten._fft_r2c)
_BATCH_NORMS = (aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training)


@functools.cache
def core_ops() -> dict[str, OpOverload]:
    found = {}
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and torch.Tag.core in (op := getattr(getattr(aten, packet), overload or "default")).tags:
            found[name] = op
    return found


def samples_of(op: OpOverload) -> list[Sample]:
    torch.manual_seed(0)
    programs = written.programs(op)
    if op.overloadpacket in _RANDOM:
        return programs
    calls = [*written.calls_of(op), *recorded.calls_of(op)]
    # In a model, weights and indices are often constants, which take other paths through the lowerings and passes.
    with_constants = [_sample(op, call, inputs=1) for call in calls[::3] if _count_tensors(call) > 1]
    return [*(_sample(op, call) for call in calls), *with_constants, *programs]


def _count_tensors(call: recorded.Arguments) -> int:
    return sum(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(call))


def _sample(op: OpOverload, call: recorded.Arguments, inputs: int | None = None) -> Sample:
    leaves, structure = pytree.tree_flatten(call)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)][:inputs]
    paired = [op.overloadpacket in _TRANSFORMS and leaves[place].is_complex() for place in places]

    def function(*tensors: Tensor) -> Any:
        filled = list(leaves)
        for place, tensor, is_pair in zip(places, tensors, paired, strict=True):
            filled[place] = torch.view_as_complex(tensor) if is_pair else tensor
        return _defined_results(op, pytree.tree_unflatten(filled, structure))

    tensors = (
        torch.view_as_real(leaves[p]).clone() if pair else leaves[p] for p, pair in zip(places, paired, strict=True)
    )
    label = ", ".join(f"{name}={describe(value)}" for name, value in call.items()) + (" (constants)" if inputs else "")
    constants = (leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and place not in places)
    return Sample(function, tuple(tensors), _judge(op, call), label, tuple(constants))


def _defined_results(op: OpOverload, call: recorded.Arguments) -> Any:
    """The op's results and the arguments that it writes to, less what PyTorch leaves to each backend."""
    if not torch.compiler.is_exporting() and not _shapes_agree(op, call):
        raise RuntimeError(f"The shapes do not suit {op}.")
    formals = op._schema.arguments
    written_to = {formal.name: call[formal.name].clone() for formal in formals if formal.is_write}
    given = call | written_to
    positional = [given.get(formal.name, formal.default_value) for formal in formals if not formal.kwarg_only]
    keywords = {formal.name: given[formal.name] for formal in formals if formal.kwarg_only and formal.name in given}
    result = op(*positional, **keywords)
    if op is aten.resize_.default:
        return result.flatten()[: min(call["self"].numel(), math.prod(call["size"]))], torch.zeros_like(result)
    if op is aten._fft_r2c.default:
        return torch.view_as_real(result)
    if op is aten._embedding_bag.default or (op.overloadpacket in _BATCH_NORMS and not call.get("training")):
        return result[0]
    if "output_mask" in call:
        return [part for part, wanted in zip(result, call["output_mask"], strict=True) if wanted]
    return result, [tensor for tensor in written_to.values() if tensor is not result]


def _shapes_agree(op: OpOverload, call: recorded.Arguments) -> bool:
    """What kernels take on trust, and resized inputs may break."""
    if op is aten._embedding_bag.default and call.get("include_last_offset"):
        return bool(call["offsets"][-1] == len(call["indices"]))
    if op is aten._fft_c2r.default:
        return call["self"].shape[call["dim"][-1]] == call["last_dim_size"] // 2 + 1
    if op is aten.convolution_backward.default:
        settings = (call[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups"))
        return aten.convolution(call["input"], call["weight"], None, *settings).shape == call["grad_output"].shape
    return True


def _judge(op: OpOverload, call: recorded.Arguments) -> Judge:
    if op.overloadpacket in (aten.empty, aten.empty_strided):
        return uninitialised
    if op.overloadpacket in (aten.sort, aten.topk):
        return functools.partial(_is_ordering, call.get("dim", -1), call.get("sorted", True))
    # With `alpha`, PyTorch rounds a product and a sum once, so results near zero differ by the terms' rounding.
    return precise if torch.Tag.pointwise in op.tags and "alpha" not in call else close


def _is_ordering(
    dim: int, is_sorted: bool, inputs: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]
) -> bool:
    """Equal elements may come in any order, but each at most once."""
    x, wanted, values, indices = (torch.atleast_1d(tensor) for tensor in (inputs[0], expected[0], *actual))
    if not 0 <= indices.min() <= indices.max() < x.shape[dim] or (indices.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    pair = (wanted, values) if is_sorted else (wanted.sort(dim).values, values.sort(dim).values)
    return precise(inputs, [pair[0], x.gather(dim, indices)], [pair[1], values])
