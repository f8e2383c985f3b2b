"""Measurements as a reader sees them. None is ever rounded up to a perfect score."""

import math

from rich.filesize import decimal

from convert_cli.measures import Measure


def magnitude(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value) or value == 0:
        return f"{value:g}"
    if not 0.01 <= abs(value) < 1e6:
        return f"{value:.1e}"
    return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"


def share(value: float) -> str:
    if not math.isfinite(value):
        return magnitude(value)
    return "100%" if value >= 1 else f"{min(value, 0.999):.1%}"


def similarity(value: float) -> str:
    """Rounded down, with two digits after the last leading nine."""
    if not 0 < value < 1:
        return magnitude(value)
    digits = min(9, 2 - math.ceil(math.log10(1 - value)))
    return f"{math.floor(value * 10**digits) / 10**digits:.{digits}f}"


def measured(measure: Measure, value: float) -> str:
    return {"error": magnitude, "similarity": similarity, "share": share}[measure.kind](value)


def overlap(value: float, top_k: int) -> str:
    """A share of the top k, as tokens out of k."""
    if not math.isfinite(value):
        return magnitude(value)
    return f"{top_k}/{top_k}" if value >= 1 else f"{min(value * top_k, top_k - 0.01):.2f}/{top_k}"


def change(value: float) -> str:
    if not math.isfinite(value):
        return magnitude(value)
    if value >= 10:
        return f"x{magnitude(value + 1)}"
    return "0.00%" if abs(value) < 5e-5 else f"{value:+.2%}"


def size(count: int) -> str:
    return decimal(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def severity(value: float) -> float:
    """A sort key under which NaN is the largest error."""
    return math.inf if math.isnan(value) else value
