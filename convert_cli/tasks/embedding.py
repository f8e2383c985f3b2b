"""An embedding model: its tokens are pooled, and then pass through the layers that sentence-transformers saved."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from convert_cli.measures import Measure
from convert_cli.tasks.tokenising import Encoded, PackageUsage, Text
from convert_cli.tasks.vector import Case, Compared, VectorTask

if TYPE_CHECKING:
    from convert_cli.source.model import Source

# The least cosine and the largest relative error in a vector's length. docs/embeddings.md has the measurements.
_LIMITS = {
    "fp32": (0.9999999, 1e-4), "fp16": (0.9999, 5e-3),
    "int8": (0.99, 0.02), "lut6": (0.98, 0.05), "int4": (0.9, 0.1), "lut4": (0.9, 0.1),
}  # fmt: skip


class Embedding(VectorTask):
    name = purpose = output = "embedding"
    answer, pipeline_tag = "nearest", "sentence-similarity"

    @staticmethod
    def recognises(source: "Source") -> bool:
        files = source.sentence
        return bool(files and files.pooling and files.overall.model_type == "SentenceTransformer")

    def forward(self, model: Any, inputs: dict[str, Tensor], *masks: Tensor) -> Tensor:
        vectors, width = pooled(model, inputs, masks[-1]), model.sentence_files.overall.truncate_dim
        return vectors[:, :width] if width else vectors

    def usage_of(self, source: "Source") -> PackageUsage:
        assert source.sentence
        similarity = source.sentence.overall.similarity_fn_name or "cosine"
        return dataclasses.replace(super().usage_of(source), similarity=similarity)

    def texts(self, usage: PackageUsage) -> Iterator[Text]:
        names = itertools.cycle([None, *usage.prompts])
        return (dataclasses.replace(text, prompt_name=next(names)) for text in super().texts(usage))

    def projection(self, vectors: Tensor, signs: Tensor) -> Tensor:
        return signs / vectors.norm(dim=-1, keepdim=True).clamp(min=1e-12)

    def measures(self, weights: str | None) -> Sequence[Measure]:
        cosine, length = _LIMITS[weights or self.settings.precision]
        return (
            Measure("cosine", "similarity", cosine, "min_cosine"),
            Measure("norm_error", "error", length, "max_drift"),
            Measure("neighbour_order", "share", None if weights else 1.0, "min_order"),
        )

    def figures(self, compared: Compared) -> dict[str, Tensor]:
        expected, actual = compared.expected, compared.actual
        wanted, found = (_closeness(compared.cases, side, compared.usage) for side in (expected, actual))
        best = wanted.topk(min(compared.top_k, len(wanted))).values
        known = wanted.where(wanted.isfinite(), torch.nan)
        spread = (known - known.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
        # The last rounding follows the size of the values, also where they hardly differ.
        tie = compared.tie_margin * (spread + known.abs().nanmean(1, keepdim=True) / 16).nan_to_num()
        # At each rank, the package's neighbour must be as near as PyTorch's, by PyTorch's own vectors.
        holds = wanted.gather(1, found.topk(best.shape[1]).indices) >= best - tie
        return {
            "cosine": functional.cosine_similarity(expected, actual, eps=1e-30).clamp(max=1),
            "norm_error": (actual.norm(dim=1) / expected.norm(dim=1) - 1).abs(),
            "neighbour_order": holds.double().mean(1),
        }

    def answers(self, cases: Sequence[Case], vectors: Tensor, usage: PackageUsage) -> list[str]:
        return [cases[at].name for at in _closeness(cases, vectors, usage).argmax(1).tolist()]


class EmbeddingWithoutPrompt(Embedding):
    """A model that attends to its prompt and does not pool it. Only the app knows where the prompt ends."""

    purpose = "embedding without the prompt"
    masks = (*Embedding.masks, "poolingMask")

    @staticmethod
    def recognises(source: "Source") -> bool:
        pooling = source.sentence and source.sentence.pooling
        return Embedding.recognises(source) and bool(pooling and not pooling.include_prompt)

    def mask_rows(self, encoded: Encoded) -> list[list[int]]:
        return [*super().mask_rows(encoded), [int(at >= encoded.prompt_tokens) for at in range(len(encoded.ids))]]


def pooled(model: Any, inputs: dict[str, Tensor], mask: Tensor) -> Tensor:
    """The result of the model's last module. `mask` marks the tokens that are pooled."""
    hidden = model(**inputs).last_hidden_state
    parts = [pool(mode, hidden, mask) for mode in model.sentence_files.pooling.pooling_mode]
    return model.after_pooling(torch.cat(parts, -1) if len(parts) > 1 else parts[0])


def pool(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    """One product with weights, which the Neural Engine runs. They are divided first, since a sum could pass fp16."""
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, torch.finfo(hidden.dtype).min).amax(1)
    places = torch.arange(mask.shape[1])
    if mode == "cls":
        weights = (places == torch.where(mask != 0, places, mask.shape[1]).amin(1, keepdim=True)).float()
    elif mode == "lasttoken":
        weights = (places == (mask * places).amax(1, keepdim=True)).float()
    else:
        weights = (mask * (places + 1) if mode == "weightedmean" else mask).float()
        total = weights.sum(1, keepdim=True).clamp(min=1)
        weights = weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
    return (weights[:, None] @ hidden)[:, 0]


def _closeness(cases: Sequence[Case], vectors: Tensor, usage: PackageUsage) -> Tensor:
    """By the model's own measure. A text is not its own neighbour, and the user's texts are not the built-in ones'."""
    if usage.similarity in ("euclidean", "manhattan"):
        closeness = -torch.cdist(vectors, vectors, 2 if usage.similarity == "euclidean" else 1)
    else:
        vectors = vectors if usage.similarity == "dot" else functional.normalize(vectors)
        closeness = vectors @ vectors.T
    numbers: dict[Encoded, int] = {}
    same = torch.tensor([numbers.setdefault(case.encoded, len(numbers)) for case in cases])
    is_users = torch.tensor([case.line is not None for case in cases])
    return closeness.nan_to_num(-1e300).masked_fill(
        (same[:, None] == same) | (is_users & ~is_users[:, None]), -torch.inf
    )
