"""Runs part of a fixed-length graph in torch on several sequences, and reports the gradients at each matrix."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from convert_cli.compress import products
from convert_cli.export.expert_products import ROUTED
from convert_cli.export.interpreter import Interpreter, matrix_of
from convert_cli.export.scans import SCAN
from convert_cli.export.sections import Section
from coreml_patches.rewriting import argument

# Sequences share a pass, and with it a reading of the weights, while their activations stay below this many elements.
_PASS_ELEMENTS = 1 << 25


class Watcher(Protocol):
    """Is told of each use of a matrix during backpropagation. Every tensor has a row for each token."""

    def product(self, weight: Node, number: int, inputs: Tensor, gradient: Tensor) -> None:
        """`number` tells which expert, if the weight is a stack of them."""

    def lookup(self, weight: Node, ids: Tensor, gradient: Tensor) -> None: ...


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
        size = max(1, _PASS_ELEMENTS // max(1, sum(map(_elements_kept, self.nodes))))
        return (range(first, min(first + size, sequences)) for first in range(0, sequences, size))

    def run(
        self, given: Mapping[Node, Sequence[Any]], count: int, watcher: Watcher | None = None
    ) -> dict[Node, Sequence[Any]]:
        """Values are listed by sequence, because the graph's shapes are those of a single one."""
        values, outputs, interpreter = dict(given), dict.fromkeys(self.outputs), _WithGradients(count, watcher)
        last_users = {source: node for node in self.nodes for source in node.all_input_nodes}
        for node in self.nodes:
            values[node] = interpreter.evaluate(node, values)
            for source in node.all_input_nodes:
                if last_users[source] is node and source not in outputs:
                    values.pop(source, None)
        return {node: values[node] for node in outputs}


def stages(sections: Sequence[Section]) -> list[Stage]:
    """A stage for each section. All that follows the last layer is one stage, so that logits are never kept."""
    sections = [section for section in sections if section.nodes]
    tail = min(len(sections) - 1, max((at + 1 for at, section in enumerate(sections) if section.layer), default=0))
    last = tuple(node for section in sections[tail:] for node in section.nodes)
    return [*(Stage(section.nodes) for section in sections[:tail]), Stage(last)]


def _elements_kept(node: Node) -> int:
    """About how much of this op's work autograd holds on to."""
    value = node.meta.get("val")
    if node.target is SCAN and value:
        return 2 * len(value[0]) * value[1].numel()
    return value.numel() if isinstance(value, Tensor) else 0


class _WithGradients(Interpreter):
    def __init__(self, count: int, watcher: Watcher | None) -> None:
        super().__init__(count)
        self._watcher = watcher

    def product(self, node: Node, x: Tensor, matrix: Any) -> Tensor:
        report = None
        if self._watcher and (weight := matrix_of(node)):
            report = partial(self._watcher.product, weight, 0)
        elif self._watcher and node.target is ROUTED and argument(node, "inputs_last"):
            # The matrix is a deferred choice from the stack, whose last operand is the expert's number.
            report = partial(self._watcher.product, argument(node, "matrices"), matrix.recipe.args[-1])
        return _Product.apply(x.requires_grad_() if report else x, (matrix, report))

    def lookup(self, node: Node, ids: Tensor, table: Tensor) -> Tensor:
        found = super().lookup(node, ids, table).clone()
        if self._watcher:
            report = partial(self._watcher.lookup, argument(node, "weight"), ids.flatten())
            found.requires_grad_().register_hook(lambda gradient: report(gradient.flatten(0, -2)))
        return found


class _Product(torch.autograd.Function):
    """A product that reads its weight again for the backward pass, where autograd would keep it in memory."""

    @staticmethod
    def forward(context: Any, x: Tensor, call: tuple[Tensor, Callable[[Tensor, Tensor], None] | None]) -> Tensor:
        context.save_for_backward(x)
        context.call = call
        return products.forward(x, call[0])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,), (weight, report) = context.saved_tensors, context.call
        gradient = gradient.flatten(0, -2)
        if report:
            report(x.detach().flatten(0, -2), gradient)
        return products.backward(gradient, weight).view(x.shape), None
