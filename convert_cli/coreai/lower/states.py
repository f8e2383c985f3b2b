"""Lays all layers' states out in the two or three that Apple's engines take, and lowers the ops on them.

The engines grow `keyCache` and `valueCache`, both `[rows, 1, heads, positions, width]`, by copying them as if they had
one shape. In most models a row is a layer. A layer with more heads takes several rows, and so does one with wider
heads. A state of a fixed shape whose name holds neither "cache" nor "kv" tells the engines not to go back in a text.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
from torch.fx import Node

from convert_cli.coreai.internals import ops
from convert_cli.coreai.values import END, Value, cast, columns, element, part, reshape, tensor_type, updated
from convert_cli.export.cache import CORNER, EXTEND, KEYS, VALUES
from convert_cli.export.pipeline import Plan
from convert_cli.export.recurrent import RECALL, STORE
from convert_cli.export.sections import state_name

RECURRENT = "recurrentState"
TARGETS = (CORNER, EXTEND, RECALL, STORE)


def pool_of(handle: Node) -> str:
    return next((name for name in (KEYS, VALUES) if str(state_name(handle)).startswith(name)), RECURRENT)


class StateLayout:
    def __init__(self, plan: Plan) -> None:
        held = {handle: next(iter(handle.users)).meta["val"] for section in plan.sections for handle in section.states}
        cached = [value.shape for handle, value in held.items() if pool_of(handle) != RECURRENT]
        self.heads = math.gcd(*(shape[1] for shape in cached)) or 1
        self.width = Counter(sorted(shape[3] for shape in cached) or [1]).most_common(1)[0][0]
        self.recurrent_width = math.gcd(
            1024, *(x.numel() for handle, x in held.items() if pool_of(handle) == RECURRENT)
        )
        self.first_rows: dict[Node, int] = {}
        rows: Counter[str] = Counter()
        for handle, value in held.items():
            self.first_rows[handle] = rows[pool := pool_of(handle)]
            if pool == RECURRENT:
                rows[pool] += value.numel() // self.recurrent_width
            else:
                rows[pool] += value.shape[1] // self.heads * math.ceil(value.shape[3] / self.width)
        # The default engine needs both caches even from a model that has no attention.
        cache = max(1, rows[KEYS], rows[VALUES]), 1, self.heads, None, self.width
        self.shapes: dict[str, tuple[int | None, ...]] = {KEYS: cache, VALUES: cache}
        if rows[RECURRENT]:
            self.shapes[RECURRENT] = rows[RECURRENT], self.recurrent_width

    def types(self) -> dict[str, Any]:
        return {name: tensor_type(shape, "f16") for name, shape in self.shapes.items()}


class Pools:
    """The states' values as they change along a section. A handle's value is the number of its first row."""

    def __init__(self, layout: StateLayout, values: dict[str, Value]) -> None:
        self._layout, self.values = layout, values

    def lower(self, node: Node, *args: Any) -> Value:
        if node.target is CORNER:
            return ops.constant([args[0]]) if isinstance(args[0], int) else args[0]
        method: Any = {EXTEND: self._extend, RECALL: self._recall, STORE: self._store}[node.target]
        return method(pool_of(node.all_input_nodes[0]), *args)

    def _extend(self, pool: str, row: Value, new: Value, begin: Value, end: Value, oldest: Value, span: Any) -> Value:
        (_, heads, _, whole_width), layout, seen = new.type.shape, self._layout, []
        rows = heads // layout.heads
        for start in range(0, whole_width, layout.width):
            width, following = min(layout.width, whole_width - start), ops.broadcasting_add(row, rows)
            piece = cast(columns(new, start, start + width), "f16")
            piece = ops.expand_dims(piece, [0]) if rows == 1 else reshape(piece, [rows, 1, layout.heads, -1, width])
            stop = [following, 1, layout.heads, end, width]
            self.values[pool] = updated(self.values[pool], [row, 0, 0, begin, 0], stop, piece)
            read = part(self.values[pool], [row, 0, 0, oldest, 0], stop, [rows, 1, layout.heads, None, width])
            seen.append(ops.shrink_dims(read, [0]) if rows == 1 else reshape(read, [1, heads, -1, width]))
            row = following
        return seen[0] if len(seen) == 1 else ops.concat(3, seen)

    def _recall(self, pool: str, row: Value, continues: Value, sizes: list[int]) -> Value:
        rows = math.prod(sizes) // (width := self._layout.recurrent_width)
        held = part(self.values[pool], [row, 0], [ops.broadcasting_add(row, rows), END], [rows, width])
        return ops.broadcasting_mul(cast(reshape(held, sizes), element(continues)), continues)

    def _store(self, pool: str, row: Value, value: Value) -> Value:
        rows = math.prod(value.type.shape) // (width := self._layout.recurrent_width)
        new = reshape(cast(value, "f16"), [rows, width])
        self.values[pool] = updated(self.values[pool], [row, 0], [ops.broadcasting_add(row, rows), width], new)
        return value


def touched(cache: Value) -> Value:
    """A cache that nothing uses is written once, because only what is written counts as a state."""
    _, _, heads, _, width = cache.type.shape
    return updated(cache, [0] * 5, [1, 1, heads, 1, width], ops.constant(np.zeros((1, 1, heads, 1, width), np.float16)))
