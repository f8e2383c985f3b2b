"""The tokens to calibrate on: the user's text, or text that the model writes itself."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from convert_cli.compress import calibration_prompts, products
from convert_cli.compress.options import LEAST_CALIBRATION_TOKENS, too_short
from convert_cli.export.scans import SCAN
from convert_cli.export.step import cache_argument
from convert_cli.precision.text import excerpts
from convert_cli.progress import Progress
from convert_cli.source import configuration, deferred
from convert_cli.source.model import Source
from convert_cli.source.tokenizer import encode
from coreml_patches.rewriting import is_call

aten = torch.ops.aten

_LENGTH = 128
TOKENS = 32 * _LENGTH
# Each step of sampling reads every weight, so many short texts are written side by side.
_STEPS = 64
# The texts are written in several batches if their caches together would take more than this.
_CACHE_BYTES = 1_500_000_000
_CANDIDATES = 100
_EXCERPTS, _EXCERPT_CHARACTERS = 64, 1024


def length(source: Source) -> int:
    return min(_LENGTH, configuration.position_limit(source.config) or _LENGTH)


def from_user(source: Source, text: str) -> Tensor:
    parts = excerpts(text, _EXCERPTS, _EXCERPT_CHARACTERS)
    stream = [token for part in parts for token in source.tokenizer.encode(part, add_special_tokens=False)]
    if len(stream) < LEAST_CALIBRATION_TOKENS:
        raise too_short("The calibration text")
    return _sequences(stream, _start(source), length(source))


@dataclass(frozen=True)
class Writer:
    """Has the model write the text. Its `repr` holds all that the text depends on besides the model."""

    source: Source = field(repr=False)
    prompts: list[list[int]]
    start: list[int]
    stop_ids: Sequence[int]
    steps: int

    @staticmethod
    def of(source: Source) -> "Writer":
        start, steps = _start(source), min(_STEPS, length(source))
        prompts = itertools.islice(itertools.cycle(_prompts(source, start, steps)), -(-TOKENS // steps))
        return Writer(source, list(prompts), start, source.stop_ids, steps)

    def write(self, graph: Graph, progress: Progress) -> Tensor:
        """A prompt is fed a token at a time, so none needs padding. `graph` is the model's, for a whole sequence."""
        model, generator, prompts = self.source.load(), torch.Generator().manual_seed(0), self.prompts
        count = math.ceil(len(prompts) * _cache_bytes(graph, self.steps / length(self.source)) / _CACHE_BYTES) or 1
        batches = [prompts[first::count] for first in range(min(count, len(prompts)))]
        stream, steps = [], self.steps + len(self.start)
        for number, batch in enumerate(batches):
            texts, cache = [prompt[:1] for prompt in batch], None
            for step in range(1, steps):
                progress("Writing calibration text", number * steps + step, len(batches) * steps)
                logits, cache = _step(model, [text[-1] for text in texts], cache)
                for text, prompt, token in zip(texts, batch, _draw(logits, self.stop_ids, generator), strict=True):
                    text.append(prompt[step] if step < len(prompt) else token)
            stream += [token for text in texts for token in text[len(self.start) :]]
        return _sequences(stream, self.start, length(self.source))


def _start(source: Source) -> list[int]:
    return [token for token in source.tokenizer.encode("a")[:1] if token == source.tokenizer.bos_token_id]


def _sequences(stream: list[int], start: list[int], length: int) -> Tensor:
    """`[sequences, length]`, from all over the stream. Each sequence starts as the tokenizer starts a text."""
    width = length - len(start)
    count, most = len(stream) // width, min(len(stream) // width, TOKENS // length)
    firsts = (number * count // most * width for number in range(most))
    return torch.tensor([start + stream[first : first + width] for first in firsts])


def _prompts(source: Source, start: list[int], steps: int) -> list[list[int]]:
    tokenizer = source.tokenizer
    prompts = [start + tokenizer.encode(text, add_special_tokens=False) for text in calibration_prompts.DOCUMENTS]
    if tokenizer.chat_template:
        chats = [
            encode(tokenizer, [{"role": "user", "content": text}], "a chat") for text in calibration_prompts.REQUESTS
        ]
        # A template with a long preamble would leave the model no room to write.
        prompts = [chat for chat in chats if len(chat) < steps * 3 // 4] + prompts
    return [prompt for prompt in prompts if prompt]


def _step(model: Any, ids: list[int], cache: Any) -> tuple[Tensor, Any]:
    name = cache_argument(model)
    with _QuickProducts():
        result = model(input_ids=torch.tensor(ids)[:, None], use_cache=True, **{name: cache})
    return deferred.whole(result.logits)[:, -1], result[name]


def _cache_bytes(graph: Graph, share: float) -> float:
    """The cache of a text that has this share of the graph's tokens: the keys and values, and the recurrent states."""
    elements = 0.0
    for node in graph.nodes:
        if node.target is SCAN:
            elements += node.meta["val"][1].numel()
        elif is_call(node, aten.scaled_dot_product_attention, aten.matmul):
            elements += share * sum(x.meta["val"].numel() for x in node.all_input_nodes[1:3] if x.op != "get_attr")
    return 4 * elements


def _draw(logits: Tensor, stops: Sequence[int], generator: torch.Generator) -> list[int]:
    logits[:, [token for token in stops if token < logits.shape[1]]] = -torch.inf
    best, ids = logits.topk(min(_CANDIDATES, logits.shape[1]))
    # A damaged weight is named later, when it is compressed.
    picks = torch.multinomial(best.nan_to_num().softmax(-1), 1, generator=generator)
    return ids.gather(1, picks).flatten().tolist()


class _QuickProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or kwargs or not isinstance(args[1], deferred.Deferred):
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        result = products.forward(deferred.whole(x), weight)
        return result if bias is None else result.add_(deferred.whole(bias))
