"""Checks that a stateful export holds for every number of tokens, and computes its symbolic sizes from the inputs."""

import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from convert_cli import torch_internals
from convert_cli.errors import ConversionError
from convert_cli.export.cache import FIXED_INSTEAD


def _sizes(inputs: list[Node]) -> list[Any]:
    return [node.meta["val"].shape[-1] for node in inputs]


def check_guards(inputs: list[Node], points: Iterable[tuple[int, ...]]) -> None:
    """A Python `if` or loop on a size is frozen at the example's value, and coremltools would not notice."""
    sizes = _sizes(inputs)
    symbols = [size.node.expr if isinstance(size, torch.SymInt) else None for size in sizes]
    if not all(isinstance(symbol, sympy.Symbol) for symbol in symbols) or len(set(symbols)) < len(symbols):
        raise ConversionError("The model's code fixes the number of tokens when it is traced.", FIXED_INSTEAD)
    env = sizes[0].node.shape_env
    conditions = {guard.expr for guard in env.guards}
    conditions |= {check.expr for checks in env.deferred_runtime_asserts.values() for check in checks}
    printed = sorted(torch_internals.as_python(c) for c in conditions if c.free_symbols <= set(symbols))
    names = [str(symbol) for symbol in symbols]
    tests = f"lambda {', '.join(names)}: ({''.join(f'{condition}, ' for condition in printed)})"
    # The text is torch's own rendering of arithmetic on these sizes, as in its compiled guards.
    evaluate = eval(tests, dict(SYMPY_INTERP))
    for point in points:
        if not all(results := evaluate(*point)):
            condition = printed[[bool(result) for result in results].index(False)]
            for name, meaning in zip(names, ["tokens", "slots", *["window"] * len(inputs)], strict=False):
                condition = condition.replace(name, meaning)
            given = f"{point[0]} new tokens in {point[1]} slots" if len(point) > 1 else f"{point[0]} tokens"
            raise ConversionError(
                f"The model's code was traced assuming {condition}, which is false for {given}.",
                FIXED_INSTEAD,
            )


def define(graph: Graph, inputs: list[Node], windows: list[int]) -> None:
    """Computes each size once, at the top of the graph, and drops the inputs that only carried one."""
    first = next(node for node in graph.nodes if node.op == "call_function")

    def add(value: Any, target: Any, *args: Any) -> Node:
        with graph.inserting_before(first):
            node = graph.call_function(target, args)
        node.meta["val"] = value
        return node

    tokens, positions, *spans = _sizes(inputs)
    count = add(tokens, torch.ops.aten.sym_size.int, inputs[0], 1)
    end = add(positions, torch.ops.aten.sym_size.int, inputs[1], inputs[1].meta["val"].dim() - 1)
    known = {tokens.node.expr: count, positions.node.expr: end}
    for window, span in zip(windows, spans, strict=True):
        reach = add(tokens + (window - 1), operator.add, count, window - 1)
        known[span.node.expr] = add(span, torch.sym_min, end, reach)
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and (earlier := known.setdefault(value.node.expr, node)) is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)
    graph.eliminate_dead_code()
    for carrier in inputs[2:]:
        graph.erase_node(carrier)
