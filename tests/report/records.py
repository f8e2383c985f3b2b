"""Made-up records, for the tests of the forms."""

import math
from dataclasses import replace
from itertools import pairwise

from convert_cli.measures import Measure
from convert_cli.parity.record import (
    MEASURED_SCHEMA,
    BadOp,
    ComparedReply,
    DeviceCost,
    Failure,
    LayerResult,
    Limits,
    MeasuredProbe,
    MeasuredVariant,
    Parting,
    Position,
    ProbeResult,
    Report,
    Variant,
)

TOKENS = ["The", " capital", " of", " France", " is", " Paris"]

# What each form would act on, were it not kept as text.
MARKUP = (
    "[bold red]r[/] [/nope] :smile: \x1b[31m \x9b2J \u202eflip \x00\x0b\ufffe\udc80 \n# h\n| a | b |\n"
    "**b** _i_ `c` `` [l](https://example.com) www.example.com @octocat #12 $x^{$ \\| "
    "</details></svg><script>document.title='x'</script><img src=x> &amp; ]]> {{ 7*7 }} \"'"
)


def probe(name="unpadded", kl=2e-5, verdict="pass", tokens=TOKENS):
    positions = tuple(
        Position(index, token, 100 + index, following, 100 + index, following, False, kl)
        for index, (token, following) in enumerate(pairwise(tokens))
    )
    return ProbeResult(name, verdict, 1.0, 1.0, 0.031, kl, positions)


def passing(name="fp16", **changes):
    variant = Variant(
        name=name,
        verdict="pass",
        package="model.mlpackage",
        bytes=270_000_000,
        positions=10,
        argmax_agreement=1.0,
        last_argmax_match=True,
        top_k=5,
        top_k_overlap=1.0,
        max_abs_diff=0.031,
        mean_kl=2e-5,
        perplexity_change=0.0012,
        first_diverging_layer=None,
        first_bad_op=None,
        limits=Limits(1e-3, None, 0.9, 1.0, 0.002),
        probes=(probe(), probe("padded left")),
        layers=tuple(LayerResult(f"model.layers.{n}", 1e-3 * (n + 1), 10.0**n, 10.0**n) for n in range(4)),
        failures=(),
        advice=(),
    )
    return replace(variant, **changes)


def failing(name="int4", **changes):
    good = probe("padded left")
    first, tie, *middle, last = good.positions
    positions = (
        first,
        replace(tie, actual_id=7, actual=" city", excused=True),
        *middle,
        replace(last, actual_id=9, actual=" Lyon", kl=math.nan),
    )
    variant = passing(
        name,
        verdict="fail",
        bytes=80_000_000,
        argmax_agreement=0.8,
        last_argmax_match=False,
        top_k_overlap=0.75,
        max_abs_diff=math.inf,
        mean_kl=math.nan,
        perplexity_change=math.nan,
        first_diverging_layer=2,
        first_bad_op=BadOp("pow", "pow_3", "model.layers.2.input_layernorm", "overflow"),
        probes=(probe(), ProbeResult("padded left", "fail", 0.6, 0.5, math.inf, math.nan, positions)),
        layers=(*passing().layers[:2], LayerResult("model.layers.2", math.nan, 1e5, math.inf)),
        failures=(Failure("padded left", "the logits are not finite", 4, " is"),),
        advice=("Convert with `--precision fp32`.",),
    )
    return replace(variant, **changes)


def report(*variants, **changes):
    verdict = "pass" if all(variant.verdict == "pass" for variant in variants) else "fail"
    return replace(Report(verdict, "simulator", None, "owner/model", "abc123", False, "0.1.0", variants), **changes)


def shipping():
    """A comparison in which the smaller variant routes a request wrongly."""
    same = ComparedReply("unpadded", "Where is it?", "To <|order|> 12", "To <|order|> 12", "pass", None, True, True)
    parting = Parting(1, "<|order|>", "<|refund|>", 0.93, 0.04)
    wrong = replace(same, package="To <|refund|> 7", verdict="fail", parting=parting, package_ends=False)
    return report(
        passing("int8", replies=(same,), device=DeviceCost(400_000_000, 256_000_000), is_compressed=True),
        failing(replies=(wrong,), device=DeviceCost(200_000_000, 64_000_000), is_compressed=True),
        smallest_passing="int8",
    )


def with_text(text):
    """A failed report with `text` in every string."""
    position = Position(0, text, 1, text, 2, text, False, 0.5)
    variant = failing(
        text,
        package=text,
        mean_kl=0.5,
        probes=(ProbeResult(text, "fail", 0.0, 0.0, 1.0, 0.5, (position,)),),
        layers=(LayerResult(text, 0.5, 1.0, 1.0),),
        first_diverging_layer=0,
        first_bad_op=BadOp(text, text, text, "nan"),
        failures=(Failure(text, text, 0, text), Failure(text, text)),
        advice=(text,),
        replies=(
            ComparedReply(text, text, f"1{text}", f"2{text}", "fail", Parting(0, text, text, 0.9, 0.1), True, True),
        ),
        device=DeviceCost(1, 1),
    )
    return report(
        variant,
        model=text,
        revision=text,
        version=text,
        runtime="coreml",
        compute_units=text,
        notes=(text,),
        smallest_passing=text,
    )


def measured(text="a cat", cosine=0.98765):
    """A failed report of a task's named figures, with `text` in every string that comes from a model or a user."""
    measures = Measure("cosine", "similarity", 0.9999, "min_cosine"), Measure("neighbour_order", "share")
    probes = (
        MeasuredProbe(
            "text 1", "pass", "A dog.", 5, "text 2", "text 2", {"cosine": 0.99999996, "neighbour_order": 1.0}
        ),
        MeasuredProbe(text, "fail", text, 4, text, text, {"cosine": cosine, "neighbour_order": 0.6}),
    )
    variant = MeasuredVariant(
        *("fp16", "fail", text, 45_200_000, "embedding", "nearest", measures, 0.03),
        figures={"cosine": cosine, "neighbour_order": 0.8},
        first_diverging_layer=0,
        first_bad_op=None,
        probes=probes,
        layers=(LayerResult(text, 0.5, 1.0, 1.0),),
        failures=(Failure(text, text),),
        advice=(),
        device=DeviceCost(50_000_000, 1),
    )
    return report(variant, schema=MEASURED_SCHEMA)
