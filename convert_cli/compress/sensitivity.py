"""Measures how the model's predictions depend on each matrix, one layer at a time.

To second order, a change `d` in a layer's result adds `(g · d)² / 2` to the KL, where `g` is the gradient of a random
projection of the logits whose covariance is the softmax's Fisher matrix. The graph runs forwards once, keeping the
values between layers on disk, and then backwards, each layer being run again for its gradients.
"""

import ctypes
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convert_cli.compress import cache, replay
from convert_cli.compress.replay import Stage
from convert_cli.compress.usage import Tally
from convert_cli.export.sections import Section, model_path
from convert_cli.progress import Progress

# A weight's path, and the number of a matrix in it, which is 0 unless it is a stack of experts.
Name = tuple[str, int]
# From an output and random signs of its shape, a random direction that is as long as an error along it matters.
Projection = Callable[[Tensor, Tensor], Tensor]


class Backpropagation:
    def __init__(self, graph: Graph, sections: Sequence[Section], ids: Tensor, projection: Projection | None) -> None:
        """Without a projection, the graph's output is taken for logits."""
        self._inputs, self._output = graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes[0]
        self._stages, self._ids, self._projection = replay.stages(sections), ids, projection
        self._generator = torch.Generator().manual_seed(0)
        # By a node's name and a sequence's number.
        self._gradients: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self._tallies: dict[Name, Tally] = {}
        # The values that no weight can change, such as masks, need no gradient.
        self._moving: set[Node] = set()
        # Gradients flow backwards, so a tied matrix has all of its gradients only once its first use is reached.
        self._firsts: dict[str, int] = {}
        for section in sections:
            self._moving.update(section.weights)
            self._moving.update(node for node in section.nodes if self._moving.intersection(node.all_input_nodes))
        for number, stage in enumerate(self._stages):
            for source in (x for node in stage.nodes for x in node.all_input_nodes if x.op == "get_attr"):
                self._firsts.setdefault(model_path(source.target), number)

    def measure(
        self, matrices: Mapping[str, Tensor], results: cache.KeptResults, key: str, progress: Progress
    ) -> dict[Name, str]:
        """Saves the usage of each of `matrices` that the text reaches, and returns their keys in `results`.

        After each layer, all that is needed to go on from there is saved under `key`.
        """
        self._matrices, keys, left = matrices, {}, len(self._stages)
        if results.has(key) and all(map(results.has, (state := results.load(key))["keys"].values())):
            keys, left = state["keys"], state["left"]
            self._gradients.update(state["gradients"])
            self._tallies = {name: Tally(**tally) for name, tally in state["tallies"].items()}
        with tempfile.TemporaryDirectory(dir=results.path(key).parent) as folder:
            self._folder = Path(folder)
            self._forward(self._stages[: max(0, left - 1)], progress)
            for number in reversed(range(left)):
                progress("Measuring how much each matrix matters", len(self._stages) - 1 - number, len(self._stages))
                for sequences in self._stages[number].passes(len(self._ids)):
                    self._pull_back(self._stages[number], sequences)
                for name in [name for name in self._tallies if self._firsts[name[0]] == number]:
                    if stored := self._tallies.pop(name).stored(self._ids.numel()):
                        keys[name] = cache.key(key, name)
                        results.save(keys[name], stored)
                tallies = {name: vars(tally) for name, tally in self._tallies.items()}
                results.save(
                    key, {"keys": keys, "left": number, "gradients": dict(self._gradients), "tallies": tallies}
                )
                _give_back_memory()
        return keys

    def product(self, weight: Node, number: int, inputs: Tensor, gradient: Tensor) -> None:
        if tally := self._tally(weight, number):
            tally.add_product(inputs, gradient)

    def lookup(self, weight: Node, ids: Tensor, gradient: Tensor) -> None:
        if tally := self._tally(weight, 0):
            tally.add_lookup(ids, gradient)

    def _tally(self, weight: Node, number: int) -> Tally | None:
        if (path := model_path(weight.target)) not in self._matrices:
            return None
        return self._tallies.setdefault((path, number), Tally(torch.zeros(self._matrices[path].shape[-2])))

    def _forward(self, stages: Sequence[Stage], progress: Progress) -> None:
        everything, sequences = range(len(self._ids)), self._ids.int()[:, None]
        for node in self._inputs:
            self._save(node, everything, sequences if node is self._inputs[0] else torch.ones_like(sequences))
        for done, stage in enumerate(stages):
            progress("Running the calibration text", done, len(stages))
            for numbers in stage.passes(len(self._ids)):
                for node, values in stage.run(self._load(stage, numbers), len(numbers)).items():
                    self._save(node, numbers, values)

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
            (value, self._draw(value) if node is self._output else self._gradients[node.name].pop(number, None))
            for node, values in results.items()
            for number, value in zip(numbers, values, strict=True)
        ]
        if ends := [(value, gradient) for value, gradient in ends if gradient is not None and value.requires_grad]:
            torch.autograd.backward(*zip(*ends, strict=True))
        for node, number, leaf in leaves:
            if leaf.grad is not None:
                self._gradients[node.name][number] = leaf.grad + self._gradients[node.name].get(number, 0)

    def _draw(self, output: Tensor) -> Tensor:
        """For logits its covariance is `diag(p) - p pᵀ`. Random signs vary far less than a drawn token's gradient."""
        if self._projection:
            return self._projection(output, self._signs(output.shape))
        p = output.softmax(-1)
        tokens, vocabulary = p.shape[-2:]
        draw = p.sqrt().mul_(self._signs((tokens + vocabulary - 1,)).unfold(0, vocabulary, 1))
        return draw.addcmul_(p, draw.sum(-1, keepdim=True), value=-1)

    def _signs(self, shape: Sequence[int]) -> Tensor:
        return torch.randint(2, shape, generator=self._generator) * 2.0 - 1

    def _save(self, node: Node, numbers: range, values: Any) -> None:
        for number, value in zip(numbers, values, strict=True):
            # A view would be saved with all that it is a view of.
            with (self._folder / f"{node.name}-{number}").open("wb") as file:
                torch.save(value.clone() if isinstance(value, Tensor) else value, file)

    def _load(self, stage: Stage, numbers: range) -> dict[Node, Sequence[Any]]:
        return {node: [torch.load(self._folder / f"{node.name}-{at}") for at in numbers] for node in stage.inputs}


def _give_back_memory() -> None:
    """A layer's many medium-sized tensors leave holes in the heap, and glibc would keep over a gigabyte of them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
