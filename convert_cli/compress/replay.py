"""Runs part of a fixed-length plan in torch on several sequences, and can watch gradients flow back through it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from convert_cli.compress import equivalents, products
from convert_cli.export import constants
from convert_cli.export.experts import ROUTED
from convert_cli.export.pipeline import Plan
from convert_cli.source.deferred import Deferred, whole
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten

# Sequences share a pass, and with it a reading of the weights, while their activations stay below this many elements.
_PASS_ELEMENTS = 1 << 25


class Watcher(Protocol):
    """Each argument has a row per token."""

    def product(self, node: Node, inputs: Tensor, gradient: Tensor) -> None: ...

    def lookup(self, node: Node, ids: Tensor, gradient: Tensor) -> None: ...


def matrix_of(node: Node) -> Node | None:
    """The weight that a linear layer or an embedding reads."""
    weight = argument(node, "weight") if is_call(node, aten.linear, aten.embedding) else None
    tensor = constants.value(weight)
    return weight if isinstance(tensor, Deferred) and tensor.dim() == 2 else None


class Stage:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = dict.fromkeys(nodes)

    @property
    def inputs(self) -> list[Node]:
        sources = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        return [source for source in sources if source.op != "get_attr" and source not in self.nodes]

    @property
    def outputs(self) -> list[Node]:
        return [node for node in self.nodes if any(user not in self.nodes for user in node.users)]

    def passes(self, sequences: int) -> Iterator[range]:
        size = max(1, _PASS_ELEMENTS // max(1, sum(map(equivalents.elements_kept, self.nodes))))
        return (range(first, min(first + size, sequences)) for first in range(0, sequences, size))

    def run(
        self, given: Mapping[Node, Sequence[Any]], count: int, watcher: Watcher | None = None
    ) -> dict[Node, Sequence[Any]]:
        """Values are listed by sequence, because the plan's shapes are those of a single one."""
        values, outputs = dict(given), dict.fromkeys(self.outputs)
        last_users = {source: node for node in self.nodes for source in node.all_input_nodes}
        for node in self.nodes:
            weight = argument(node, "matrices") if is_call(node, ROUTED) else matrix_of(node)
            for source in node.all_input_nodes:
                if source.op == "get_attr" and source is not weight:
                    values[source] = [whole(constants.value(source))] * count
            if weight is None:
                op = equivalents.function_of(node)
                calls = (map_arg((node.args, node.kwargs), lambda x: values[x][at]) for at in range(count))  # noqa: B023
                values[node] = [op(*args, **kwargs) for args, kwargs in calls]
            else:
                apply = _product if is_call(node, aten.linear) else _routed if is_call(node, ROUTED) else _lookup
                values[node] = apply(node, constants.value(weight), values, watcher)
            for source in node.all_input_nodes:
                if last_users[source] is node and source not in outputs:
                    values.pop(source, None)
        return {node: values[node] for node in outputs}


def stages(plan: Plan) -> list[Stage]:
    """The plan's sections. All that follows the last layer is one stage, so that logits are never kept."""
    sections = [section for section in plan.sections if section.nodes]
    tail = min(len(sections) - 1, max((at + 1 for at, section in enumerate(sections) if section.layer), default=0))
    last = tuple(node for section in sections[tail:] for node in section.nodes)
    return [*(Stage(section.nodes) for section in sections[:tail]), Stage(last)]


def _product(node: Node, weight: Tensor, values: Mapping[Node, Any], watcher: Watcher | None) -> Sequence[Tensor]:
    x = torch.stack(list(values[argument(node, "input")]))
    results = _Product.apply(x.requires_grad_() if watcher else x, (node, weight, watcher)).unbind()
    if (bias := argument(node, "bias")) is None:
        return results
    return [result + shift for result, shift in zip(results, values[bias], strict=True)]


def _lookup(node: Node, weight: Tensor, values: Mapping[Node, Any], watcher: Watcher | None) -> Sequence[Tensor]:
    ids = torch.stack(list(values[argument(node, "indices")]))
    found = aten.embedding.default(weight, ids).clone()
    if watcher:
        found.requires_grad_().register_hook(lambda back: watcher.lookup(node, ids.flatten(), back.flatten(0, -2)))
    return found.unbind()


def _routed(node: Node, weight: Tensor, values: Mapping[Node, Any], watcher: Watcher | None) -> Sequence[Tensor]:
    """An expert sees too few of the tokens to be calibrated on them, so gradients only pass through it."""
    x, chosen = (torch.cat(list(values[argument(node, name)])) for name in ("x", "chosen"))
    experts, counts = chosen.unique(return_counts=True)
    order, results = chosen.argsort(stable=True), []
    for expert, share in zip(experts.tolist(), x[order].split(counts.tolist()), strict=True):
        matrix = weight[expert] if argument(node, "inputs_last") else weight[expert].T
        results.append(_Product.apply(share, (node, matrix, None)))
    return torch.cat(results)[order.argsort()].split(len(node.meta["val"]))


class _Product(torch.autograd.Function):
    """Autograd would keep the weight for the way back. This reads it again."""

    @staticmethod
    def forward(context: Any, x: Tensor, call: tuple[Node, Tensor, Watcher | None]) -> Tensor:
        context.save_for_backward(x)
        context.call = call
        return products.forward(x, call[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,), (node, weight, watcher) = context.saved_tensors, context.call
        gradient = gradient.flatten(0, -2)
        if watcher:
            watcher.product(node, x.detach().flatten(0, -2), gradient)
        return products.backward(gradient, weight).view(x.shape), None
