"""Decides where each layer's cache lies within the two states that a package has.

A cache and a state are both `[1, rows, positions, width]`, with a row for each head. Caches lie below one another, and
narrow ones side by side, so that heads of unequal sizes need no padding and no cache has to be reshaped.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from convert_cli.export.cache import FLAG, KEYS, VALUES
from convert_cli.interface import LONGEST_AXIS, STATE_ALIGNMENT

Shape = tuple[int, ...]

# Tensors of 2 GB have failed to load (apple/coremltools#1807). An element has two bytes.
MOST_ELEMENTS = 950_000_000


@dataclass(frozen=True)
class Pool:
    shape: Shape
    # The index at which each cache starts within the state.
    corners: dict[str, Shape]


def two_states(caches: Mapping[str, Shape], used_positions: int) -> Iterator[tuple[str, Pool]]:
    """The states of a stateful package, each with the stem of its name. No call writes past `used_positions`.

    A hybrid's recurrent states have no positions, so they share the second state, and its keys and values the first.
    """
    keys, values = ({name: shape for name, shape in caches.items() if name.startswith(stem)} for stem in (KEYS, VALUES))
    others = {name: shape for name, shape in caches.items() if name not in keys | values}
    if keys and others.keys() <= {FLAG}:
        first, *rest = _bounded(keys)
        pool = _with_flag(_packed(first), next(iter(first)), used_positions) if others else _packed(first)
        yield from ((KEYS, one) for one in (pool, *map(_packed, rest)))
        yield from ((VALUES, _packed(part)) for part in _bounded(values))
        return
    # swift-transformers needs both names, so a model without attention fills the first with one of its other states.
    attention = keys | values or dict([others.popitem()] if others else [])
    yield from ((KEYS, _packed(part)) for part in _bounded(attention))
    yield from ((VALUES, _packed(part)) for part in _bounded(others))


def _bounded(caches: Mapping[str, Shape]) -> list[dict[str, Shape]]:
    """Divides the caches, in order, into as few groups as keep each state below `MOST_ELEMENTS`."""
    if not caches or len(caches) == 1 or math.prod(_packed(caches).shape) <= MOST_ELEMENTS:
        return [dict(caches)] if caches else []
    entries = list(caches.items())
    for count in itertools.count(2):
        size = math.ceil(len(entries) / count)
        parts = [dict(entries[start : start + size]) for start in range(0, len(entries), size)]
        if size == 1 or all(math.prod(_packed(part).shape) <= MOST_ELEMENTS for part in parts):
            break
    return parts


def _packed(caches: Mapping[str, Shape]) -> Pool:
    """The arrangement with the fewest elements. Of equally small ones, it is the narrowest."""
    sizes = sorted((shape[3] for shape in caches.values()), reverse=True)
    widths = {sizes[0], *(width for width in itertools.accumulate(sizes) if width <= LONGEST_AXIS)}
    return min((_shelved(caches, width) for width in sorted(widths)), key=lambda pool: math.prod(pool.shape))


def _shelved(caches: Mapping[str, Shape], width: int) -> Pool:
    """The tallest cache goes first, and each goes on the first shelf that has room for it."""
    corners: dict[str, Shape] = {}
    # How many columns of each shelf are taken, by the shelf's first row.
    taken: dict[int, int] = {}
    rows = 0
    for name, (_, heads, _, size) in sorted(caches.items(), key=lambda entry: (-entry[1][1], -entry[1][3])):
        row = next((row for row, columns in taken.items() if columns + size <= width), rows)
        rows += 0 if row in taken else heads
        corners[name] = 0, row, 0, taken.get(row, 0)
        taken[row] = taken.get(row, 0) + size
    return Pool((1, rows, _aligned(max(shape[2] for shape in caches.values())), max(taken.values())), corners)


def _with_flag(pool: Pool, first: str, position: int) -> Pool:
    """Puts the flag in a spare cell after the first layer's keys.

    The simulator cannot batch calls between the uses of those two, and in the first layer that span is shortest.
    """
    (_, rows, positions, width), (_, row, _, column) = pool.shape, pool.corners[first]
    return Pool(
        (1, rows, max(positions, _aligned(position + 1)), width), pool.corners | {FLAG: (0, row, position, column)}
    )


def _aligned(positions: int) -> int:
    return math.ceil(positions / STATE_ALIGNMENT) * STATE_ALIGNMENT
