"""Lowers the cache's ops to the pattern that `ct.convert` emits for a buffer: read, update a slice, write, read."""

import math

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from convert_cli.export.cache import CORNER, EXTEND, FIRST_SLOT
from convert_cli.export.recurrent import RECALL, STORE
from convert_cli.settings import STATE_ALIGNMENT
from coreml_patches import lowers

_ALL_BUT_SLOTS = [True, True, False, True]


def shape(handle: Node, slots: int) -> tuple[int, ...]:
    user = next(iter(handle.users))
    if user.target is FIRST_SLOT:
        return 1, STATE_ALIGNMENT
    if user.target in (RECALL, STORE):
        return _aligned(tuple(user.meta["val"].shape))
    batch, heads, _, size = user.meta["val"].shape
    return batch, heads, slots, size


def _aligned(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A state of an odd shape is kept flat, and padded."""
    if any(size % STATE_ALIGNMENT == 0 for size in shape[-2:]):
        return shape
    return 1, math.ceil(math.prod(shape) / STATE_ALIGNMENT) * STATE_ALIGNMENT


@lowers(RECALL)
def recall(node: Node, state: Var, continues: Var, shape: list[int]) -> Var:
    held = mb.read_state(input=state)
    if held.shape != tuple(shape):
        held = mb.reshape(x=mb.slice_by_size(x=held, begin=[0, 0], size=[1, math.prod(shape)]), shape=shape)
    return mb.mul(x=mb.cast(x=held, dtype="fp32"), y=continues)


@lowers(STORE)
def store(node: Node, state: Var, value: Var) -> Var:
    shape = tuple(node.meta["val"].shape)
    # MIL does not work out that the end of a flexible tensor has a fixed size.
    held = mb.reshape(x=mb.cast(x=value, dtype="fp16"), shape=shape if state.shape == shape else [1, math.prod(shape)])
    if held.shape != state.shape:
        held = mb.pad(x=held, pad=[0, state.shape[1] - held.shape[1]], constant_val=np.float16(0))
    mb.coreml_update_state(state=state, value=held)
    return value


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
