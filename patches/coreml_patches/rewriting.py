"""Edits to an exported graph that keep each node's fake value and origin."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_arg

_ORIGIN = ("nn_module_stack", "stack_trace")


def is_call(value: object, *targets: object) -> bool:
    """Whether `value` is a node that calls one of `targets`, which are overloads or their packets."""
    if not isinstance(value, Node) or value.op != "call_function":
        return False
    return value.target in targets or getattr(value.target, "overloadpacket", None) in targets


def argument(node: Node, name: str) -> Any:
    """The argument that the op's schema calls `name`, however it was passed."""
    for position, formal in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if formal.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, formal.default_value)
    raise KeyError(name)


def insert(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new call just ahead of `before`, from the same module."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: before.meta[key] for key in _ORIGIN if key in before.meta}
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda source: source.meta["val"])
    # Arithmetic on sizes has no tensor, and needs no mode.
    with detect_fake_mode((fake_args, fake_kwargs, before.meta.get("val"))) or nullcontext():
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def become(node: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Turn `node` into another call with the same result. It keeps its name, which may be a program's output."""
    node.target, node.args, node.kwargs = target, args, kwargs
