"""Measures how the model's predictions depend on each matrix, one layer at a time.

To second order, a change `d` in a layer's result adds `(g · d)² / 2` to the KL, where `g` is the gradient of a random
projection of the logits whose covariance is the softmax's Fisher matrix. The plan runs forwards once, keeping the
values between layers on disk, and then backwards, each layer being run again for its gradients.
"""

import ctypes
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convert_cli.compress import replay
from convert_cli.compress.replay import Stage
from convert_cli.compress.usage import Tally, Usage
from convert_cli.export.interpreter import matrix_of
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import model_path
from convert_cli.progress import Progress
from convert_cli.tasks.task import Calibration


def usages(
    plan: Plan, ids: Tensor, paths: Collection[str], scratch: Path, progress: Progress, own: Calibration | None = None
) -> Iterator[tuple[str, Usage]]:
    """The usage of each of `paths` that is a linear layer's matrix or an embedding, from the last layer back."""
    stages = replay.stages(plan)
    # Gradients flow backwards, so a tied matrix has all of its gradients only once its first use is reached.
    firsts: dict[str, Stage] = {}
    for stage in stages:
        for weight in filter(None, map(matrix_of, stage.nodes)):
            firsts.setdefault(model_path(weight.target), stage)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        passes = _Backpropagation(plan, ids, paths, Path(folder), own)
        for number, stage in enumerate(stages[:-1]):
            progress("Running the calibration text", number, len(stages) - 1)
            passes.forward(stage)
        for stage in reversed(stages):
            passes.backward(stage)
            for path in [path for path in passes.tallies if firsts[path] is stage]:
                if usage := passes.tallies.pop(path).usage():
                    _give_back_memory()
                    yield path, usage


def _give_back_memory() -> None:
    """A layer's many medium-sized tensors leave holes in the heap, and glibc would keep over a gigabyte of them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _Backpropagation:
    def __init__(self, plan: Plan, ids: Tensor, paths: Collection[str], folder: Path, own: Calibration | None) -> None:
        self._own = own
        self._logits, self._count, self._paths, self._folder = plan.output, len(ids), paths, folder
        self._tokens = ids.numel()
        self._generator = torch.Generator().manual_seed(0)
        self._gradients: dict[Node, dict[int, Tensor]] = defaultdict(dict)
        # The values that no weight can change, such as masks, need no gradient.
        self._moving: set[Node] = set()
        for section in plan.sections:
            self._moving.update(section.weights)
            self._moving.update(node for node in section.nodes if self._moving.intersection(node.all_input_nodes))
        self._pass = range(0)
        self.tallies: dict[str, Tally] = {}
        sequences, (tokens, *masks) = ids.int()[:, None], plan.inputs.values()
        self._save(tokens, range(len(ids)), sequences)
        for mask in masks:
            self._save(mask, range(len(ids)), torch.ones_like(sequences))

    def forward(self, stage: Stage) -> None:
        for numbers in stage.passes(self._count):
            for node, values in stage.run(self._load(stage, numbers), len(numbers)).items():
                self._save(node, numbers, values)

    def backward(self, stage: Stage) -> None:
        for numbers in stage.passes(self._count):
            self._pass = numbers
            self._pull_back(stage, numbers)

    def product(self, node: Node, inputs: Tensor, gradient: Tensor) -> None:
        self._record(node, lambda tally: tally.add_product(inputs, gradient, self._pass))

    def lookup(self, node: Node, ids: Tensor, gradient: Tensor) -> None:
        self._record(node, lambda tally: tally.add_lookup(ids, gradient, self._pass))

    def _record(self, node: Node, add: Callable[[Tally], None]) -> None:
        weight = matrix_of(node)
        if weight and (path := model_path(weight.target)) in self._paths:
            add(self.tallies.setdefault(path, Tally(len(weight.meta["val"]), self._tokens, self._count)))

    def _pull_back(self, stage: Stage, numbers: range) -> None:
        given = self._load(stage, numbers)
        leaves = [
            (node, number, value.requires_grad_())
            for node in given.keys() & self._moving
            for number, value in zip(numbers, given[node], strict=True)
            if isinstance(value, Tensor) and value.is_floating_point()
        ]
        with torch.enable_grad():
            results = stage.run(given, len(numbers), self)
        ends = [
            (value, self._projection(value) if node is self._logits else self._gradients[node].pop(number, None))
            for node, values in results.items()
            for number, value in zip(numbers, values, strict=True)
        ]
        if ends := [(value, gradient) for value, gradient in ends if gradient is not None and value.requires_grad]:
            torch.autograd.backward(*zip(*ends, strict=True))
        for node, number, leaf in leaves:
            if leaf.grad is not None and number in self._gradients[node]:
                self._gradients[node][number] += leaf.grad
            elif leaf.grad is not None:
                self._gradients[node][number] = leaf.grad.clone()

    def _projection(self, logits: Tensor) -> Tensor:
        """A draw with covariance `diag(p) - p pᵀ`. Random signs vary far less than the gradient of a drawn token."""
        if self._own:
            return self._own.projection(logits, torch.randint(2, logits.shape, generator=self._generator) * 2.0 - 1)
        p = logits.softmax(-1)
        tokens, vocabulary = p.shape[-2:]
        signs = torch.randint(2, (tokens + vocabulary - 1,), generator=self._generator) * 2.0 - 1
        draw = p.sqrt().mul_(signs.unfold(0, vocabulary, 1))
        return draw.addcmul_(p, draw.sum(-1, keepdim=True), value=-1)

    def _save(self, node: Node, numbers: range, values: Any) -> None:
        for number, value in zip(numbers, values, strict=True):
            # A view would be saved with all that it is a view of.
            torch.save(value.clone() if isinstance(value, Tensor) else value, self._folder / f"{node.name}-{number}")

    def _load(self, stage: Stage, numbers: range) -> dict[Node, Sequence[Any]]:
        return {node: [torch.load(self._folder / f"{node.name}-{at}") for at in numbers] for node in stage.inputs}
