"""A reranker, or cross-encoder, which gives one logit for how well a document answers a query."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from convert_cli.errors import InputError
from convert_cli.measures import Measure
from convert_cli.tasks import classifier, sample_texts
from convert_cli.tasks.classifier import Classifier
from convert_cli.tasks.embedding import pool
from convert_cli.tasks.tokenising import PackageUsage, Text
from convert_cli.tasks.vector import Case, Compared

if TYPE_CHECKING:
    from convert_cli.source.model import Source


class Reranker(Classifier):
    name, purpose = "reranker", "reranking"
    answer, pipeline_tag = "score", "text-ranking"

    @staticmethod
    def recognises(source: "Source") -> bool:
        """A model with one logit is one, unless it says that it predicts a number or a label of a single text."""
        if not Classifier.recognises(source) or classifier.logit_count(source) > 1:
            return False
        return bool(source.sentence or classifier.named_activation(source)) or source.config.problem_type is None

    def forward(self, model: Any, inputs: dict[str, Tensor], *masks: Tensor) -> Tensor:
        if not (answers := model.sentence_files and model.sentence_files.logit_score):
            return super().forward(model, inputs, *masks)
        # A language model ranks by how much likelier it finds one next token than another, such as yes and no.
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: (pool("lasttoken", args[0], masks[0])[:, None],)):
            logits = model(**inputs).logits[:, 0]
        yes = logits[:, answers.true_token_id, None]
        return yes if answers.false_token_id is None else yes - logits[:, answers.false_token_id, None]

    def usage_of(self, source: "Source") -> PackageUsage:
        activation = classifier.named_activation(source) or "Sigmoid"
        return dataclasses.replace(super().usage_of(source), labels=(), activation=activation)

    def texts(self, usage: PackageUsage) -> Iterator[Text]:
        """Each query with its own answers, and with the best answer to the query before it."""
        groups = list(sample_texts.ANSWERS.items())
        for at, (query, answers) in enumerate(groups):
            yield from (Text(answer, query) for answer in (*answers, groups[at - 1][1][0]))

    def accepted(self, given: Text, label: str) -> Text:
        if given.query is not None:
            return given
        if given.text.count("\t") != 1:
            raise InputError(
                f"{label} is one text, and a reranker takes a query and a document.",
                'Give --query to `convert embed`. In --prompts, put a tab between the two, or write {"query": "...", '
                '"document": "..."} in a .jsonl file.',
            )
        query, document = given.text.split("\t")
        return dataclasses.replace(given, query=query, text=document)

    def measures(self, weights: str | None) -> Sequence[Measure]:
        return *self.on_logits(weights), Measure("order", "share", None if weights else 1.0, "min_order")

    def figures(self, compared: Compared) -> dict[str, Tensor]:
        """A document's order is the share of its query's other documents that stay on the same side of it."""
        numbers: dict[Any, int] = {}
        keys = [(case.text.query, case.line is None) for case in compared.cases]
        groups = torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])
        rivals = (groups[:, None] == groups).fill_diagonal_(False)
        wanted, found = (side - side.T for side in (compared.expected, compared.actual))
        holds = (wanted * found > 0) | (wanted.abs() <= compared.tie_margin * classifier.spread(compared))
        broken = (rivals & ~holds).sum(1).double() / rivals.sum(1).clamp(min=1)
        return classifier.differences(compared) | {"order": 1 - broken}

    def answers(self, cases: Sequence[Case], vectors: Tensor, usage: PackageUsage) -> list[str]:
        return [f"{score:.4g}" for (score,) in classifier.scores(vectors, usage).tolist()]
