"""Lowers one FX node to MIL, by our lowering where there is one and by coremltools' otherwise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from coreml_patches import ops, stock  # noqa: F401  (importing `ops` records the lowerings)
from coreml_patches.errors import UnsupportedOps
from coreml_patches.limits import check_tensor, is_empty, origin
from coreml_patches.ops.dtypes import cast, dtype_of, wrap
from coreml_patches.registry import LOWERINGS

Lowered = Var | Sequence[Var]

_SKIP_EMPTY_INPUTS = (torch.ops.aten.cat.default, torch.ops.aten._assert_tensor_metadata.default)


def check_supported(graph: Graph) -> None:
    """Raise one error that lists every op of `graph` without a lowering."""
    modules: dict[str, dict[str, None]] = {}
    for node in graph.nodes:
        if node.op == "call_function" and node.target not in LOWERINGS and not stock.has_handler(node):
            name = str(node.target) if hasattr(node.target, "namespace") else node.target.__name__
            modules.setdefault(name, {})[origin(node)] = None
    if modules:
        raise UnsupportedOps({name: list(found) for name, found in sorted(modules.items())})


def lower_node(node: Node, values: Mapping[Node, Lowered]) -> Lowered:
    """Add the MIL ops for one `call_function` node to the open function. `values` holds its inputs."""
    if is_empty(node):
        # Only a concatenation may use this, and it drops it.
        return mb.const(val=np.zeros(0, np.float32))
    check_tensor(node)
    if node.target not in _SKIP_EMPTY_INPUTS:
        for source in node.all_input_nodes:
            check_tensor(source)

    if node.target in LOWERINGS:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        result = LOWERINGS[node.target](node, *args, **kwargs)
    else:
        result = stock.lower(node, _promoted(node, values))
    if getattr(node.target, "namespace", None) != "aten":
        return result
    return _with_dtype(result, node.meta.get("val"), overflows=_may_overflow(node))


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _may_overflow(node: Node) -> bool:
    return _is_pointwise(node) or any(word in str(node.target) for word in ("to_copy", "copy.", "sum", "prod", "mm"))


def _promoted(node: Node, values: Mapping[Node, Lowered]) -> Mapping[Node, Lowered]:
    """coremltools' pointwise handlers compute in their input's dtype, where PyTorch promotes to the result's."""
    if not _is_pointwise(node) or not isinstance(node.meta.get("val"), torch.Tensor):
        return values
    dtype = dtype_of(node)
    if not dtype.is_floating_point:
        return values
    return {
        source: values[source]
        if dtype_of(source) == torch.bool and len(node.all_input_nodes) > 1
        else cast(values[source], dtype)
        for source in node.all_input_nodes
    }


def _with_dtype(result: Any, expected: object, overflows: bool) -> Any:
    if isinstance(expected, list | tuple):
        parts = [result] if isinstance(result, Var) else result
        return [_with_dtype(part, like, overflows) for part, like in zip(parts, expected, strict=False)]
    if not isinstance(expected, torch.Tensor) or not isinstance(result, Var) or expected.is_complex():
        return result
    result = cast(result, expected.dtype)
    return wrap(result, expected.dtype) if overflows else result
