"""A text classifier, which gives a logit for each of its labels."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from convert_cli.measures import Measure
from convert_cli.tasks import sample_texts
from convert_cli.tasks.embedding import pool, pooled
from convert_cli.tasks.text import LOGITS
from convert_cli.tasks.tokenising import PackageUsage, Text
from convert_cli.tasks.vector import Case, Compared, VectorTask

if TYPE_CHECKING:
    from convert_cli.source.model import Source

# The largest error in a logit, as a fraction of the logits' spread. docs/embeddings.md has the measurements.
_DRIFT = {"fp32": 1e-4, "fp16": 0.03, "int8": 0.2, "lut6": 0.25, "int4": 0.5, "lut4": 0.5}


class Classifier(VectorTask):
    name, purpose, output = "classifier", "classification", LOGITS
    answer, pipeline_tag, takes_pairs = "label", "text-classification", True

    @staticmethod
    def recognises(source: "Source") -> bool:
        is_cross_encoder = source.sentence and source.sentence.overall.model_type == "CrossEncoder"
        return bool(is_cross_encoder) or source.loader == "AutoModelForSequenceClassification"

    def forward(self, model: Any, inputs: dict[str, Tensor], *masks: Tensor) -> Tensor:
        if model.sentence_files and model.sentence_files.pooling:
            return pooled(model, inputs, masks[0])
        if not (hasattr(model, "score") and type(model).__module__.startswith("transformers.")):
            return model(**inputs).logits
        # transformers' decoders score the last token that is not their padding token, and never look at the mask.
        pad = model.config.get_text_config().pad_token_id
        mask = masks[0] if pad is None else masks[0] * (inputs["input_ids"] != pad)
        return model.score(pool("lasttoken", model.base_model(**inputs).last_hidden_state, mask))

    def usage_of(self, source: "Source") -> PackageUsage:
        config, count = source.config, logit_count(source)
        labels = tuple(str(config.id2label.get(at, f"LABEL_{at}")) for at in range(count))
        # Where the files name no activation, transformers' pipeline chooses it so.
        is_each_alone = config.problem_type == "multi_label_classification" or count == 1
        usual = "Identity" if config.problem_type == "regression" else "Sigmoid" if is_each_alone else "Softmax"
        if source.sentence and count > 1:
            # sentence-transformers leaves several logits as they are.
            usual = "Identity"
        return dataclasses.replace(
            super().usage_of(source), labels=labels, activation=named_activation(source) or usual
        )

    def texts(self, usage: PackageUsage) -> Iterator[Text]:
        yield from super().texts(usage)
        yield from (Text(answers[0], query) for query, answers in sample_texts.ANSWERS.items())

    def measures(self, weights: str | None) -> Sequence[Measure]:
        return *self.on_logits(weights), Measure("labels", "share", None if weights else 1.0, "min_argmax_agreement")

    def on_logits(self, weights: str | None) -> Sequence[Measure]:
        drift = _DRIFT[weights or self.settings.precision]
        return Measure("drift", "error", drift, "max_drift"), Measure("max_abs_diff", "error", None, "max_abs_diff")

    def figures(self, compared: Compared) -> dict[str, Tensor]:
        expected, actual, tie = compared.expected, compared.actual, compared.tie_margin * spread(compared)
        if compared.usage.activation == "Sigmoid":
            # Each label holds or not by itself, on its side of zero.
            holds = (((expected > 0) == (actual > 0)) | (expected.abs() <= tie)).all(1)
        else:
            holds = expected.gather(1, actual.argmax(1, keepdim=True))[:, 0] >= expected.amax(1) - tie
        return differences(compared) | {"labels": holds.double()}

    def answers(self, cases: Sequence[Case], vectors: Tensor, usage: PackageUsage) -> list[str]:
        best, places = scores(vectors, usage).max(1)
        return [f"{usage.labels[at]} {score:.3f}" for at, score in zip(places.tolist(), best.tolist(), strict=True)]

    def results(self, vectors: Tensor, usage: PackageUsage) -> Tensor:
        return scores(vectors, usage)


def logit_count(source: "Source") -> int:
    files = source.sentence
    if files and files.logit_score:
        return 1
    widths = [getattr(layer, "out_features", None) for layer, _ in (files.layers if files else ())]
    return next(filter(None, reversed(widths)), source.config.num_labels)


def named_activation(source: "Source") -> str | None:
    """What sentence-transformers applies to a cross-encoder's logits. It has stored that in three places over time."""
    from convert_cli.source import sentence_layers

    path = (
        (source.sentence and source.sentence.overall.activation_fn)
        or (getattr(source.config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(source.config, "sbert_ce_default_activation_function", None)
    )
    return type(sentence_layers.activation(str(path))).__name__ if path else None


def scores(logits: Tensor, usage: PackageUsage) -> Tensor:
    from convert_cli.source import sentence_layers

    if usage.activation == "Softmax":
        return logits.softmax(-1)
    return sentence_layers.activation(f"torch.nn.{usage.activation}")(logits)


def spread(compared: Compared) -> Tensor:
    """Of the built-in cases' logits, so that no text of the user's widens a limit. Rounding follows their size too."""
    logits = compared.expected[compared.is_built_in]
    return (logits.std() + logits.abs().max() / 16).clamp(min=1e-12)


def differences(compared: Compared) -> dict[str, Tensor]:
    largest = (compared.actual - compared.expected).abs().amax(1)
    return {"drift": largest / spread(compared), "max_abs_diff": largest}
