"""Finds each attention in a graph, fused or not, and measures how much fp16 would move its probabilities.

A softmax feels the absolute error of its scores. fp16 holds a score of 1,000 only to within a quarter, so large scores
are wrong long before they overflow.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convert_cli.export.interpreter import Interpreter, Values, matrix_of
from convert_cli.precision import nodes
from convert_cli.precision.ranges import HEADROOM
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten

_HIDDEN = -1e8
# An image has thousands of patches, so the trial takes only so many of its queries as give about this many scores.
_MOST_SCORES = 1 << 20

Rounding = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Attention:
    queries: Node
    keys: Node
    # The ops from the product of the two up to the softmax, in order. Fused attention is a single op.
    scoring: tuple[Node, ...]

    @property
    def softmax(self) -> Node:
        return self.scoring[-1]

    @property
    def is_fused(self) -> bool:
        return len(self.scoring) == 1

    @property
    def ignores_shifts(self) -> bool:
        """Whether adding one number to a query's scores changes nothing. It does with a soft cap or with sinks."""
        steps = (aten.add, aten.div, aten.mul, aten.reshape, aten.view, aten.where)
        return all(is_call(node, *steps) for node in self.scoring[1:-1])


def find(graph: Graph) -> Iterator[Attention]:
    activations = nodes.activations(graph)
    for node in activations:
        if is_call(node, aten.scaled_dot_product_attention):
            yield Attention(argument(node, "query"), argument(node, "key"), (node,))
        elif is_call(node, aten.softmax, aten._softmax):
            found = nodes.upstream([node], lambda x: nodes.is_product(x) or bool(matrix_of(x)) or x not in activations)
            products = [x for x in found if nodes.is_product(x) and all(arg in activations for arg in x.args)]
            if len(products) == 1:
                scoring = products
                for later in sorted(found):
                    scoring += [later] * any(source in scoring for source in later.all_input_nodes)
                yield Attention(*scoring[0].args, tuple(scoring))  # type: ignore[arg-type, call-arg]


def exact(x: Tensor) -> Tensor:
    return x


def rounded(x: Tensor) -> Tensor:
    return x.half().float()


def rounded_scores(x: Tensor) -> Tensor:
    """A score that has no headroom left counts as lost, unless a mask has hidden it."""
    if x.amin() > _HIDDEN:
        return rounded(x * HEADROOM).div_(HEADROOM)
    return rounded_scores(x.where(x > _HIDDEN, 0)).where(x > _HIDDEN, x)


class RoundingTrial:
    """One attention on the values of some calls, with its operands and scores rounded in any way."""

    def __init__(self, attention: Attention, interpreter: Interpreter, values: Values, starts: Tensor) -> None:
        """`starts` is `[calls, tokens]`: where the text of each token begins."""
        self.attention, self.interpreter, self.values, self._starts = attention, interpreter, values, starts
        self.keys = interpreter.of(attention.keys, values)
        self._stride = 1
        if (
            attention.is_fused
            and starts.shape[1] == 1 == argument(attention.softmax, "attn_mask").meta["val"].shape[-2]
        ):
            # An odd stride does not stay in one column of the image.
            self._stride = attention.queries.meta["val"].shape[:-1].numel() * self.keys[0].shape[-2] // _MOST_SCORES | 1
        self.probabilities = self._probabilities(self.keys, exact, exact)

    def result(self) -> Sequence[Tensor]:
        """The value of the softmax's node, or of the fused op."""
        if not self.attention.is_fused:
            return self.probabilities
        if self._stride > 1:
            return self.interpreter.evaluate(self.attention.softmax, self.values)
        values = self.interpreter.of(argument(self.attention.softmax, "value"), self.values)
        return list(map(torch.matmul, self.probabilities, values))

    def error(self, keys: Sequence[Tensor], queries: Rounding = exact, scores: Rounding = exact) -> float:
        """The mean KL divergence of a head's probabilities, estimated by the Hellinger distance."""
        moved = self._probabilities(keys, queries, scores)
        pairs = zip(self.probabilities, moved, strict=True)
        error = torch.stack([2 * q.sqrt_().sub_(p.sqrt()).square_().sum(-1).mean() for p, q in pairs]).mean()
        return float(error.nan_to_num(math.inf))

    def _probabilities(self, keys: Sequence[Tensor], queries: Rounding, scores: Rounding) -> list[Tensor]:
        attention, interpreter = self.attention, self.interpreter
        rows = [queries(x[..., :: self._stride, :]) for x in interpreter.of(attention.queries, self.values)]
        if attention.is_fused:
            # Core ML's op has only the usual scale, so the lowering applies any other to the queries.
            scale = rows[0].shape[-1] ** -0.5
            rows = [q * ((argument(attention.softmax, "scale") or scale) / scale) for q in rows]
            masks = interpreter.of(argument(attention.softmax, "attn_mask"), self.values)
            logits = [mask.add(scores(q @ k.mT), alpha=scale) for q, k, mask in zip(rows, keys, masks, strict=True)]
            return [self._within_texts(x, call).softmax(-1) for call, x in enumerate(logits)]
        values: ChainMap = ChainMap({attention.queries: rows, attention.keys: keys}, self.values)  # type: ignore[arg-type]
        for node in attention.scoring[:-1]:
            values[node] = [scores(x) if isinstance(x, Tensor) else x for x in interpreter.evaluate(node, values)]
        last, axis = attention.softmax.all_input_nodes[0], argument(attention.softmax, "dim")
        return [self._within_texts(x, call).softmax(axis) for call, x in enumerate(values[last])]

    def _within_texts(self, scores: Tensor, call: int) -> Tensor:
        """Hides from each token the texts that are packed before its own. Stacked heads repeat the rows."""
        starts = self._starts[call]
        if scores.shape[-2] % len(starts) or scores.shape[-1] < len(starts):
            return scores
        # Empty cache slots may come before the tokens. The first token's key is the first that its query sees.
        first = (scores.flatten(0, -2)[0] > _HIDDEN).int().argmax()
        earlier = torch.arange(scores.shape[-1]) < first + starts.repeat(scores.shape[-2] // len(starts))[:, None]
        return scores.masked_fill(earlier, -math.inf)
