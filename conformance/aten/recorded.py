"""Calls of the core ops, recorded while PyTorch's own test samples run."""

import functools
import itertools
import random
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.aten.sample import describe

Arguments = dict[str, Any]

DTYPES = (torch.float32, torch.int32, torch.bool)
# For each op and dtype. PyTorch has over a thousand samples for some pooling ops.
MOST = 60

_CONVOLUTIONS = tuple(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))

# The entries of `op_db` that reach an op which has none under its own name.
_ENTRIES = {
    "_adaptive_avg_pool2d": ("adaptive_avg_pool2d",),
    "_adaptive_avg_pool2d_backward": ("adaptive_avg_pool2d",),
    "_adaptive_avg_pool3d": ("adaptive_avg_pool3d",),
    "_cdist_forward": ("cdist",),
    "_embedding_bag": ("embedding_bag",),
    "_fft_c2r": ("fft.irfft", "fft.irfft2", "fft.irfftn"),
    "_fft_r2c": ("fft.rfft", "fft.rfft2", "fft.rfftn", "fft.fft"),
    "_local_scalar_dense": ("item",),
    "_log_softmax": ("log_softmax",),
    "_pdist_forward": ("pdist",),
    "_softmax": ("softmax",),
    "_to_copy": ("to", "bool", "int", "char", "byte", "short", "float", "half"),
    "alias": ("alias_copy",),
    "avg_pool2d_backward": ("avg_pool2d",),
    "col2im": ("unfold",),
    "convolution": _CONVOLUTIONS,
    "convolution_backward": _CONVOLUTIONS,
    "embedding_dense_backward": ("embedding",),
    "index": ("__getitem__",),
    "max_pool2d_with_indices": ("max_pool2d",),
    "max_pool3d_with_indices": ("max_pool3d",),
    "native_group_norm_backward": ("group_norm",),
    "native_layer_norm_backward": ("layer_norm",),
    "upsample_bilinear2d": ("upsample_bilinear", "interpolate"),
    "upsample_nearest2d": ("upsample_nearest", "interpolate"),
} | {f"{kind}_pad{axes}d": ("pad",) for kind in ("reflection", "replication") for axes in (1, 2, 3)}

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_IN_GRADIENTS = ("col2im", "_embedding_bag")
# What another overload leaves implicit.
_IMPLIED = {"start": 0, "dim": None}


def _family(op: OpOverload) -> str:
    return op.overloadpacket.__name__.removesuffix("_").replace("alias_copy", "alias")


class _Recorder(TorchDispatchMode):
    def __init__(self, family: str) -> None:
        super().__init__()
        self.family = family
        self.calls: list[Arguments] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _family(func) == self.family:
            named = dict(zip((formal.name for formal in func._schema.arguments), args, strict=False)) | kwargs
            self.calls.append(pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), named))
        elif torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return func(*args, **kwargs)


def _run(entry: Any, sample: Any, with_gradients: bool) -> None:
    with torch.inference_mode(not with_gradients):
        result = entry.op(sample.input, *sample.args, **sample.kwargs)
    if with_gradients and isinstance(result, Tensor) and result.requires_grad:
        result.backward(torch.randn(result.shape))


@functools.cache
def _calls(name: str, dtype: torch.dtype) -> list[Arguments]:
    with_gradients = name in _ENTRIES and (name.endswith("_backward") or name in _IN_GRADIENTS)
    recorder = _Recorder(name.removesuffix("_"))
    for entry in op_db:
        wanted = entry.name.removeprefix("nn.functional.") in _ENTRIES.get(name, (name,))
        if not wanted or dtype not in entry.supported_dtypes("cpu") or (with_gradients and not dtype.is_floating_point):
            continue
        torch.manual_seed(0)
        for sample in list(entry.sample_inputs("cpu", dtype, requires_grad=with_gradients)):
            with recorder, warnings.catch_warnings(action="ignore"):
                _run(entry, sample, with_gradients)
    return recorder.calls


def _adapted(op: OpOverload, call: Arguments) -> Arguments | None:
    """A call of any overload as one of `op`, if it can be."""
    formals = {formal.name: formal for formal in op._schema.arguments}
    if any(name not in formals and value is not None for name, value in call.items()):
        return None
    adapted = {}
    for name, formal in formals.items():
        if name not in call and formal.has_default_value():
            continue
        if name not in call and name not in _IMPLIED:
            return None
        value, kind = call.get(name, _IMPLIED.get(name)), str(formal.type)
        if "number" in kind and isinstance(value, Tensor):
            if value.numel() == 0:
                return None
            value = value.flatten()[0].item()
        adapted[name] = [value] if "List[int]" in kind and isinstance(value, int) else value
    return adapted


def _plain(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def _fingerprint(arguments: Arguments) -> str:
    """Samples of one shape can differ in where their zeros are, which decides the path through many ops."""
    zeros = [min(int(leaf.count_nonzero()), 2) for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    return describe([list(arguments.items()), zeros])


def _distinct(op: OpOverload, dtype: torch.dtype) -> Iterator[Arguments]:
    seen = set()
    for call in _calls(op.overloadpacket.__name__, dtype):
        arguments = _adapted(op, call)
        if arguments is None or (key := _fingerprint(arguments)) in seen:
            continue
        seen.add(key)
        arguments = pytree.tree_map_only(Tensor, _plain, arguments)
        try:
            op(**pytree.tree_map_only(Tensor, torch.clone, arguments))
        except (RuntimeError, TypeError, IndexError):
            continue  # Valid for the overload that was recorded, and not for this one.
        yield arguments


def calls_of(op: OpOverload) -> list[Arguments]:
    by_dtype = (list(_distinct(op, dtype)) for dtype in DTYPES)
    chosen = (calls if len(calls) <= MOST else random.Random(0).sample(calls, MOST) for calls in by_dtype)
    return list(itertools.chain.from_iterable(chosen))
