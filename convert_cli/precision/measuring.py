"""Runs an exported graph on the measuring text, streaming its weights, and records what fp16 would have to hold."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convert_cli.errors import ConversionError, Error
from convert_cli.export import constants
from convert_cli.export.interpreter import Interpreter, matrix_of
from convert_cli.export.recurrent import RECALL
from convert_cli.export.scans import SCAN
from convert_cli.export.tracing import LAYER_OUTPUT
from convert_cli.precision import attention, long_runs, nodes, outlier_tokens, ranges, text
from convert_cli.precision.attention_repairs import Errors
from convert_cli.precision.logits import Offset, OutputHead
from convert_cli.precision.ranges import NOTHING, Key, Range
from convert_cli.progress import Progress
from convert_cli.source.model import Source
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten

# From the tokens of a first call to the graph's inputs, by name.
Feed = Callable[[Sequence[int]], Mapping[str, Any]]

# Each pass reads every weight once. The built-in text takes one pass, and the user's text takes more.
_PASS_TOKENS = 512
# A package of very few tokens is measured on the start of the text alone, since each call costs time.
_MOST_CALLS = 48
_CALL_TOKENS, _HEAD_ROWS = 128, 24


@dataclass
class Measurements:
    ranges: dict[Key, Range] = field(default_factory=dict)
    # By the key of the softmax or of the fused op.
    attention: dict[Key, Errors] = field(default_factory=dict)
    offset: Offset | None = None
    # What a graph without a language model's head gave for its sample.
    output: Tensor | None = None


def call_length(graph: Graph, most: int) -> int:
    """For a graph of flexible shapes. Short calls are quicker, but a recurrent state needs a long one to grow."""
    is_recurrent = graph.find_nodes(op="call_function", target=RECALL)
    calls = math.ceil(text.BUDGET / min(most, text.BUDGET if is_recurrent else _CALL_TOKENS))
    return math.ceil(text.BUDGET / calls)


@torch.no_grad()
def measure(
    graph: Graph, feed: Feed, length: int, context: int, source: Source, user_text: str, progress: Progress
) -> Measurements:
    """The graph takes calls of `length` tokens, and the package holds `context`."""
    progress(stage := "Measuring ranges")
    tokenizer, table = source.tokenizer, _embedding_table(graph)
    vocabulary = min(len(tokenizer), source.config.get_text_config().vocab_size)
    outliers = [] if table is None else outlier_tokens.find(table, min(vocabulary, len(table)))
    calls = list(text.packed(text.built_in(tokenizer, vocabulary, outliers), length))[:_MOST_CALLS]
    calls += text.packed(text.from_user(tokenizer, vocabulary, user_text), length)
    step, measurements = max(1, _PASS_TOKENS // length), Measurements()
    for first in range(0, len(calls), step):
        batch = calls[first : first + step]
        _Pass(graph, batch, feed, context, measurements).run(
            lambda share: progress(stage, first + share * len(batch), len(calls))  # noqa: B023
        )
    return measurements


@torch.no_grad()
def measure_sample(
    graph: Graph, inputs: Mapping[str, Any], context: int, has_head: bool, known: Measurements, progress: Progress
) -> None:
    """Adds one call whose inputs are not plain text, such as an image."""
    progress(stage := "Measuring ranges")
    one_text = text.PackedCall((0,), (0,))
    sample = _Pass(graph, [one_text], lambda _: inputs, context, known, has_head)
    sample.run(lambda share: progress(stage, share, 1))


def _widened(x: Tensor) -> Tensor:
    """The graph computes in fp32, whatever the package takes."""
    return x.float() if x.is_floating_point() else x


def _embedding_table(graph: Graph) -> Tensor | None:
    lookups = graph.find_nodes(op="call_function", target=aten.embedding.default)
    return next((constants.value(table) for table in map(matrix_of, lookups) if table), None)


class _Pass:
    def __init__(
        self,
        graph: Graph,
        calls: Sequence[text.PackedCall],
        feed: Feed,
        context: int,
        measurements: Measurements,
        has_head: bool = True,
    ) -> None:
        self._context, self._run_ends = context, [long_runs.run_ends(call.ids) for call in calls]
        self._measurements, self._interpreter = measurements, Interpreter(len(calls))
        self._keys, self._head = ranges.keys(graph), OutputHead.find(graph) if has_head else None
        self._attentions = {found.softmax: found for found in attention.find(graph)}
        self._starts = torch.tensor([call.starts for call in calls])
        feeds = [feed(call.ids) for call in calls]
        self._values: dict[Node, Sequence[Any]] = {
            node: [_widened(torch.from_numpy(inputs[node.target])) for inputs in feeds]
            for node in graph.find_nodes(op="placeholder")
        }
        # An attention computes its own scores, which `RoundingTrial` judges in place of their range.
        scores = {node for found in self._attentions.values() for node in found.scoring[:-1]}
        self._nodes = [node for node in graph.nodes if node.op == "call_function" and node not in scores]

    def run(self, advance: Callable[[float], None]) -> None:
        for number, node in enumerate(self._nodes):
            try:
                if self._head and node is self._head.node:
                    return self._measure_head(self._head)
                self._values[node] = self._evaluate(node)
            except (Error, OSError):
                raise
            except Exception as error:
                raise ConversionError(f"{node.target} in {nodes.module(node)} cannot be measured: {error}") from error
            if node in self._keys:
                self._record(node, self._values[node])
            if node.target is LAYER_OUTPUT:
                self._values = {x: held for x, held in self._values.items() if any(user > node for user in x.users)}
                advance(number / len(self._nodes))
        self._measurements.output = self._values[node.graph.output_node().all_input_nodes[0]][0]

    def _evaluate(self, node: Node) -> Sequence[Any]:
        if node.target is SCAN:
            calls = self._interpreter.arguments(node, self._values), self._interpreter.evaluate(node, self._values)
            return [
                long_runs.extended(operands, scanned, ends, self._context)
                for (operands, _), scanned, ends in zip(*calls, self._run_ends, strict=True)
            ]
        if node not in self._attentions:
            return self._interpreter.evaluate(node, self._values)
        trial = attention.RoundingTrial(self._attentions[node], self._interpreter, self._values, self._starts)
        errors, known = Errors.measure(trial), self._measurements.attention
        known[self._keys[node]] = max(errors, known.get(self._keys[node], errors), key=lambda one: one.everything)
        return trial.result()

    def _record(self, node: Node, results: Sequence[Tensor]) -> None:
        known, key = self._measurements.ranges, self._keys[node]
        # The calls differ in shape where a model picks tokens by their values.
        for x in [torch.stack(list(results))] if len({x.shape for x in results}) == 1 else results:
            if x.numel():
                known[key] = known.get(key, NOTHING) | Range.of(x)

    def _measure_head(self, head: OutputHead) -> None:
        """The head is the largest product, so it runs on a few rows: the longest ones and an even spread."""
        source = argument(head.node, "input")
        source = source.args[0] if is_call(source, aten.index_select) else source
        rows = torch.stack(list(self._values[source])).flatten(0, -2)
        longest = rows.norm(dim=1).argsort(descending=True, stable=True)[: _HEAD_ROWS // 6]
        chosen = torch.cat([longest, torch.linspace(0, len(rows) - 1, _HEAD_ROWS - len(longest)).long()])
        (results,) = Interpreter(1).evaluate(head.node, {argument(head.node, "input"): [rows[chosen]]})
        self._record(head.node, [results])
        if head.factor is not None:
            offset, known = Offset.measure(results, head.factor), self._measurements.offset
            self._measurements.offset = max(offset, known or offset, key=lambda one: one.error)
