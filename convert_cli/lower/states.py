"""Lowers the cache's ops to the pattern that `ct.convert` emits for a buffer: read, update a slice, write, read."""

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from convert_cli.export.cache import CORNER, EXTEND, FIRST_SLOT
from convert_cli.settings import STATE_ALIGNMENT
from coreml_patches import lowers

_ALL_BUT_SLOTS = [True, True, False, True]


def shape(handle: Node, slots: int) -> tuple[int, ...]:
    user = next(iter(handle.users))
    if user.target is FIRST_SLOT:
        return 1, STATE_ALIGNMENT
    batch, heads, _, size = user.meta["val"].shape
    return batch, heads, slots, size


@lowers(EXTEND)
def extend(node: Node, state: Var, new: Var, begin: Var, end: Var, oldest: Var, span: Var | int) -> Var:
    masks = {"begin_mask": _ALL_BUT_SLOTS, "end_mask": _ALL_BUT_SLOTS}
    updated = mb.slice_update(
        x=mb.read_state(input=state), update=mb.cast(x=new, dtype="fp16"), begin=begin, end=end, **masks
    )
    seen = mb.coreml_update_state(state=state, value=updated)
    if not isinstance(span, int):
        seen = mb.slice_by_index(x=seen, begin=oldest, end=end, **masks)
    elif span < seen.shape[2]:
        seen = mb.slice_by_size(x=seen, begin=oldest, size=list(node.meta["val"].shape))
    return mb.cast(x=seen, dtype="fp32")


@lowers(CORNER)
def corner(node: Node, slot: Var | int) -> Var:
    return mb.concat(values=[0, 0, slot, 0], axis=0)


@lowers(FIRST_SLOT)
def first_slot(node: Node, state: Var, begin: Var) -> Var:
    begins_at_zero = mb.cast(x=mb.equal(x=begin, y=0), dtype="fp16")
    used = mb.coreml_update_state(state=state, value=mb.maximum(x=mb.read_state(input=state), y=begins_at_zero))
    flag = mb.slice_by_index(x=used, begin=[0, 0], end=[1, 1], squeeze_mask=[True, False])
    return mb.cast(x=mb.sub(x=np.float16(1), y=flag), dtype="int32")
