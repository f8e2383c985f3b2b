"""Reaches the end of a long context without computing every position before it.

Filling the context is most of the gate's work. A stateful package can instead be called at a later position, once the
cache in between holds copies of the last few keys and values that it wrote. transformers' cache repeats its own in the
same way. Attention then spans the whole context on both sides, with new tokens at its start, its middle and its end.

Zeros would not do: they draw attention away from the first token, and a trained model then amplifies any rounding.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from convert_cli.tasks.probes import Gap, Probe

# How many tokens stand at the start, in the middle and at the end. The last of them go in one by one.
_FIRST, _MIDDLE, _LAST, _SINGLE = 24, 24, 32, 4
_REPEATED = 16
# Filling a context of up to this many tokens costs too little to skip.
_LONGEST_FILLED = 512


def shortened(probe: Probe, windows: Sequence[int]) -> Probe | None:
    """From the probe that fills the context. The middle tokens leave the widest window as the last ones come."""
    size = len(probe.ids)
    if size <= _LONGEST_FILLED:
        return None
    edges = (size - window - _LAST for window in reversed(windows))
    middle = next((edge for edge in edges if _FIRST <= edge <= size - _LAST - _MIDDLE), size // 2)
    ids = (*probe.ids[:_FIRST], *probe.ids[middle : middle + _MIDDLE], *probe.ids[-_LAST:])
    stops = itertools.accumulate((_FIRST, _MIDDLE, _LAST - _SINGLE, *[1] * _SINGLE))
    # transformers keeps one position less than a sliding window.
    period = min(_REPEATED, *(window - 1 for window in windows or [size]))
    gaps = Gap(_FIRST, middle - _FIRST, period), Gap(_FIRST + _MIDDLE, size - _LAST - middle - _MIDDLE, period)
    name = probe.name.replace("full", "end of the")
    return dataclasses.replace(
        probe, name=name, ids=ids, positions=tuple(range(len(ids))), stops=tuple(stops), gaps=gaps
    )


def skip(cache: Any, gap: Gap) -> None:
    """Extends one of transformers' caches across the gap."""
    places = torch.arange(gap.count) % gap.period - gap.period
    for layer in (layer for layer in cache.layers if layer.keys is not None):
        layer.update(layer.keys[:, :, places], layer.values[:, :, places])
