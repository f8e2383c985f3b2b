"""The result of the gate. Every form of report is drawn from it, and its JSON is the stored format.

A field that is added has a default, so that earlier reports open under the same schema.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from convert_cli.measures import Measure

# A report of `MeasuredVariant`s has a schema of its own, so that a reader of the first says why it cannot open one.
SCHEMA, MEASURED_SCHEMA = 1, 2

Verdict = Literal["pass", "fail"]


@dataclass(frozen=True)
class Limits:
    """What each probe must meet. None is no limit."""

    max_kl: float
    max_abs_diff: float | None
    min_top_k_overlap: float
    # The share of positions whose argmax agrees, or flips within a tie.
    min_argmax_agreement: float
    # A tie is a margin in the reference of at most this fraction of the spread of the position's logits.
    tie_margin: float
    # The mean, over positions, of the spread of the differences relative to the spread of the logits.
    max_drift: float | None = None
    # In a reply to the user's prompt: PyTorch's probability for its own token, less that for the package's.
    max_reply_gap: float | None = None


@dataclass(frozen=True)
class Position:
    """One input token, and what each side predicts after it."""

    index: int
    token: str
    expected_id: int
    expected: str
    actual_id: int
    actual: str
    # The two differ, and the reference's margin between them is a tie.
    excused: bool
    kl: float


@dataclass(frozen=True)
class ProbeResult:
    name: str
    verdict: Verdict
    argmax_agreement: float
    top_k_overlap: float
    max_abs_diff: float
    mean_kl: float
    # In order, ending with the probe's last token. A long probe is compared at only some of its positions.
    positions: tuple[Position, ...]


@dataclass(frozen=True)
class Parting:
    """The first token at which two replies differ."""

    # Counted from the start of the reply.
    index: int
    expected: str
    actual: str
    # Both are PyTorch's.
    expected_probability: float
    actual_probability: float


@dataclass(frozen=True)
class ComparedReply:
    """What each side writes, greedily, after one probe."""

    probe: str
    # Of a chat, the last message.
    prompt: str
    reference: str
    package: str
    # None for a built-in prompt, whose reply is only reported.
    verdict: Verdict | None
    # None if the replies match.
    parting: Parting | None
    # Whether each came to an end token. Otherwise the gate stopped it.
    reference_ends: bool
    package_ends: bool


@dataclass(frozen=True)
class LayerResult:
    module: str
    # The error of the layer's output, relative to the size of the reference's.
    error: float
    # The largest magnitude in the layer's output: in PyTorch, and as the package holds it.
    reference_peak: float
    package_peak: float


@dataclass(frozen=True)
class BadOp:
    """The first op that overflowed or made a NaN."""

    op: str
    output: str
    module: str | None
    kind: Literal["overflow", "nan"]


@dataclass(frozen=True)
class Failure:
    """One limit that one probe broke, and the position that broke it worst. Without a position, `token` is empty."""

    probe: str
    reason: str
    index: int = 0
    token: str = ""


@dataclass(frozen=True)
class DeviceCost:
    """Estimates from the saved program, in bytes."""

    memory: int
    # The weights that are read to decode one token.
    read_per_token: int


@dataclass(frozen=True)
class Variant:
    """One package that predicts tokens. Any float may be NaN or infinite."""

    name: str
    verdict: Verdict
    package: str
    bytes: int
    positions: int
    argmax_agreement: float
    last_argmax_match: bool
    top_k: int
    top_k_overlap: float
    max_abs_diff: float
    mean_kl: float
    # The package's perplexity on the probes over the reference's, less one.
    perplexity_change: float
    first_diverging_layer: int | None
    first_bad_op: BadOp | None
    limits: Limits
    probes: tuple[ProbeResult, ...]
    # Indexed by layer number. Empty on a runtime that cannot see inside the package.
    layers: tuple[LayerResult, ...]
    failures: tuple[Failure, ...]
    # What to try after a failure.
    advice: tuple[str, ...]
    replies: tuple[ComparedReply, ...] = ()
    # Set in a comparison only.
    device: DeviceCost | None = None
    # Whether `limits` are on the loss from compression, which holds the built-in probes together.
    is_compressed: bool = False


@dataclass(frozen=True)
class MeasuredProbe:
    name: str
    verdict: Verdict
    # What was fed, and how many tokens it has without padding.
    text: str
    tokens: int
    # What PyTorch and the package answer, in the task's words: a label, a score or a nearest neighbour.
    expected: str
    actual: str
    # By the names of the variant's measures.
    figures: dict[str, float]


@dataclass(frozen=True)
class MeasuredVariant:
    """One package that is judged by its task's named figures. The fields that `Variant` also has mean the same."""

    name: str
    verdict: Verdict
    package: str
    bytes: int
    task: str
    # What a probe's `expected` and `actual` are.
    answer: str
    # The first is the one that ranks probes and is plotted.
    measures: tuple[Measure, ...]
    tie_margin: float
    figures: dict[str, float]
    first_diverging_layer: int | None
    first_bad_op: BadOp | None
    probes: tuple[MeasuredProbe, ...]
    layers: tuple[LayerResult, ...]
    failures: tuple[Failure, ...]
    advice: tuple[str, ...]
    replies: tuple[ComparedReply, ...] = ()
    device: DeviceCost | None = None
    is_compressed: bool = False


AnyVariant = Variant | MeasuredVariant


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    # "simulator", "coreml", "coreai" or "coreai-widened".
    runtime: str
    # Set on Core ML only.
    compute_units: str | None
    model: str
    revision: str | None
    # Whether the reference's results came from a saved file, which makes KL a lower bound.
    saved_reference: bool
    version: str
    variants: tuple[AnyVariant, ...]
    # Sentences for the reader of a comparison.
    notes: tuple[str, ...] = ()
    # In a comparison, the name of the smallest variant that passed.
    smallest_passing: str | None = None
    schema: int = SCHEMA


def with_failures(report: Report, failures: Sequence[Failure], advice: Sequence[str]) -> Report:
    """The report of one package, failed for these reasons too, if there are any. `advice` replaces its own."""
    if not failures:
        return report
    (variant,) = report.variants
    failed = replace(variant, verdict="fail", failures=(*failures, *variant.failures), advice=tuple(advice))
    return replace(report, verdict="fail", variants=(failed,))
