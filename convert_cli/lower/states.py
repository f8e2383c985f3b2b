"""Lowers the cache's ops to the pattern that `ct.convert` emits for a buffer: read, update a slice, write, read."""

import math

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.fx import Node

from convert_cli.export.cache import CORNER, EXTEND, TEXT_START
from convert_cli.export.recurrent import RECALL, STORE
from convert_cli.interface import STATE_ALIGNMENT
from coreml_patches import lowers
from coreml_patches.ops.shapes import size_of

_ALL_BUT_POSITIONS = [True, True, False, True]


def shape(handle: Node, positions: int) -> tuple[int, ...]:
    """The shape of a handle's state. It always has rank 4, as `assemble/joined_caches.py` needs."""
    user = next(iter(handle.users))
    if user.target is TEXT_START:
        return 1, 1, 1, 1
    if user.target in (RECALL, STORE):
        # Recurrent states of any shape are kept as equal square tiles, so that they stack in one pool.
        tiles = math.ceil(user.meta["val"].numel() / STATE_ALIGNMENT**2)
        return 1, tiles, STATE_ALIGNMENT, STATE_ALIGNMENT
    batch, heads, _, size = user.meta["val"].shape
    return batch, heads, positions, size


@lowers(RECALL)
def recall(node: Node, state: Var, continues: Var, shape: list[int]) -> Var:
    held = mb.read_state(input=state)
    if math.prod(shape) < math.prod(state.shape):
        held = mb.slice_by_size(x=mb.reshape(x=held, shape=[-1]), begin=[0], size=[math.prod(shape)])
    return mb.mul(x=mb.cast(x=mb.reshape(x=held, shape=shape), dtype="fp32"), y=continues)


@lowers(STORE)
def store(node: Node, state: Var, value: Var) -> Var:
    held, count = mb.cast(x=value, dtype="fp16"), node.meta["val"].numel()
    if padding := math.prod(state.shape) - count:
        held = mb.pad(x=mb.reshape(x=held, shape=[1, count]), pad=[0, padding], constant_val=np.float16(0))
    mb.coreml_update_state(state=state, value=mb.reshape(x=held, shape=state.shape))
    return value


@lowers(EXTEND)
def extend(node: Node, state: Var, new: Var, begin: Var, end: Var, oldest: Var, span: Var) -> Var:
    masks = {"begin_mask": _ALL_BUT_POSITIONS, "end_mask": _ALL_BUT_POSITIONS}
    updated = mb.slice_update(
        x=mb.read_state(input=state), update=mb.cast(x=new, dtype="fp16"), begin=begin, end=end, **masks
    )
    seen = mb.coreml_update_state(state=state, value=updated)
    return mb.cast(x=mb.slice_by_index(x=seen, begin=oldest, end=end, **masks), dtype="fp32")


@lowers(CORNER)
def corner(node: Node, position: Var | int) -> Var:
    return mb.concat(values=[0, 0, position, 0], axis=0)


@lowers(TEXT_START)
def text_start(node: Node, state: Var, begin: Var, count: Var, mask: Var) -> Var:
    """A text starts at position 0, or at 1 if the mask is swift-transformers' single row for several tokens.

    One token at position 1 looks the same from both callers, so it leaves the flag as it is.
    """
    latest_start = mb.cast(x=mb.less(x=size_of(mask, 2), y=count), dtype="int32")
    continues = mb.cast(x=mb.greater(x=begin, y=latest_start), dtype="fp16")
    begins_at_zero = mb.cast(x=mb.equal(x=begin, y=0), dtype="fp16")
    used = mb.maximum(x=mb.mul(x=mb.read_state(input=state), y=continues), y=begins_at_zero)
    flag = mb.reshape(x=mb.coreml_update_state(state=state, value=used), shape=[1])
    return mb.cast(x=mb.sub(x=np.float16(1), y=flag), dtype="int32")
