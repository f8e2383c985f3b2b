"""Reaches the end of a long context without computing every position before it.

Filling the context is most of the gate's work. A stateful package can instead be called at a later position, which
leaves the keys and values in between as the zeros that its states start with. transformers' cache is given the same
zeros. Attention then spans the whole context on both sides, with real tokens at its start, its middle and its end.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from convert_cli.package.metadata import Metadata
from convert_cli.tasks.probes import Probe

# How many tokens stand at the start, in the middle and at the end. The last of them go in one by one.
_FIRST, _MIDDLE, _LAST, _SINGLE = 24, 24, 32, 4
# Filling a context of up to this many tokens costs too little to skip.
_LONGEST_FILLED = 512


def suits(metadata: Metadata) -> bool:
    """Compression's loss is measured on whole texts. Where the keys are shifted, a zero is another key on each side."""
    return not metadata.weight_errors and all(repair.kind != "shift keys" for repair in metadata.repairs)


def shortened(probe: Probe, windows: Sequence[int]) -> Probe | None:
    """From the probe that fills the context. The middle tokens leave the widest window as the last ones come."""
    size = len(probe.ids)
    if size <= _LONGEST_FILLED:
        return None
    edges = (size - window - _LAST for window in reversed(windows))
    middle = next((edge for edge in edges if _FIRST <= edge <= size - _LAST - _MIDDLE), size // 2)
    ids = (*probe.ids[:_FIRST], *probe.ids[middle : middle + _MIDDLE], *probe.ids[-_LAST:])
    stops = itertools.accumulate((_FIRST, _MIDDLE, _LAST - _SINGLE, *[1] * _SINGLE))
    gaps = (_FIRST, middle - _FIRST), (_FIRST + _MIDDLE, size - _LAST - middle - _MIDDLE)
    name = probe.name.replace("full", "end of the")
    return dataclasses.replace(
        probe, name=name, ids=ids, positions=tuple(range(len(ids))), stops=tuple(stops), gaps=gaps
    )


def skip(cache: Any, count: int) -> None:
    """Appends so many positions of zeros to one of transformers' caches."""
    for layer in (layer for layer in cache.layers if count and layer.is_initialized):
        layer.update(*(x.new_zeros(*x.shape[:2], count, x.shape[3]) for x in (layer.keys, layer.values)))
