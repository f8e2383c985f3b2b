"""Runs a batch of calls through one function together, so that each weight is read once for all of them.

Each call runs alone through the segment between two `linear` ops. The `linear` then takes the rows of all calls as one
matrix, and so does a product with a mixture's experts. A segment never ends between a state's read and its write, so
calls that share a state see each other's writes in order.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convert_cli.calls import Feed
from convert_cli.errors import InputError
from convert_cli.package.program import Function, Op, Value
from convert_cli.simulator import gathered_matmul
from convert_cli.simulator.batching import PendingCall, batches, most_tokens
from convert_cli.simulator.binding import Binder, BoundOp, Frame
from convert_cli.simulator.head import find_head
from convert_cli.simulator.states import State, state_spans, tightened, touches_by_state

# How many logits are computed at once, and how many are handed over at once.
HEAD_ELEMENTS = 1 << 25
PIECE_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class _Segment:
    """Steps that each call takes alone, the states that they use, and the product that the calls then share."""

    steps: Sequence[BoundOp]
    states: Sequence[Value]
    # The states that no later segment uses.
    finished: Sequence[Value]
    product: BoundOp | None


class BatchedFunction:
    def __init__(self, function: Function, binder: Binder, watched: Collection[str] = ()) -> None:
        if (logits := function.main_output) is None:
            raise InputError("The package has no output of shape [1, tokens, width].")
        ops = tightened(function.body)
        head = find_head(ops, logits, watched)
        in_head = set(head.ops)
        body = [op for op in ops if op not in in_head]
        self._logits = logits
        self._head_inputs = {value: binder.tensor(value) for value in head.inputs}
        self._head = binder.steps(head.ops, [logits])
        for step in self._head:
            step.allow_any_size(1)
        self._segments = _segments(binder.steps(body, head.inputs))
        self._body_cost, self._head_cost = _cost(body), _cost(head.ops)
        self._group_tokens = most_tokens(body, (segment.product.op for segment in self._segments if segment.product))
        uses = Counter(state for segment in self._segments for state in segment.states)
        self._state_bytes = sum(state.type.bytes for state in uses)
        # A run holds only these states while it waits for a shared product.
        self._lasting_bytes = sum(state.type.bytes for state, count in uses.items() if count > 1)

    def body(
        self,
        batch: Sequence[PendingCall],
        open_frame: Callable[[Feed, dict[str, State]], Frame],
        observe: Callable[[PendingCall, BoundOp], None],
        advance: Callable[[float], None],
    ) -> None:
        """Runs all but the head, calling `observe` after each step of each call.

        Each call's frame is left with the wanted rows of the head's inputs. `advance` takes the work just done.
        """
        for group in batches(batch, lambda pending: pending.tokens, self._group_tokens):
            for pending in group:
                pending.frame = open_frame(pending.call.feed, pending.states)
            share = sum(pending.tokens for pending in group) * self._body_cost / len(self._segments)
            for segment in self._segments:
                for pending in group:
                    _run_segment(segment, pending, observe)
                    if segment.product is None:
                        pending.frame = self._wanted_rows(pending)
                if segment.product:
                    _run_shared_product(segment.product, group, observe)
                advance(share)

    def head(
        self, batch: Sequence[PendingCall], observe: Callable[[BoundOp, Frame], None], advance: Callable[[float], None]
    ) -> Iterator[Tensor]:
        """The logits of the rows that `body` left in these calls."""
        if not any(len(pending.call.rows) for pending in batch):
            return
        vocabulary = self._logits.type.shape[-1] or 1
        step_rows, piece_rows = (max(1, elements // vocabulary) for elements in (HEAD_ELEMENTS, PIECE_ELEMENTS))
        inputs = [torch.cat([pending.frame.pop(value) for pending in batch], 1) for value in self._head_inputs]
        for parts in zip(*(rows.split(step_rows, 1) for rows in inputs), strict=True):
            frame = dict(zip(self._head_inputs, parts, strict=True))
            for step in self._head:
                step.execute(frame)
                observe(step, frame)
                step.release(frame)
            advance(parts[0].shape[1] * self._head_cost)
            yield from (piece.float() for piece in frame.pop(self._logits)[0].split(piece_rows))

    def held_bytes(self, last: PendingCall) -> int:
        """The states that a run holds while it waits for other runs. One that changes function holds them all."""
        return self._state_bytes if last.phase else self._lasting_bytes

    def work(self, pending: PendingCall) -> float:
        """This call's part of all that `advance` is given."""
        return pending.tokens * self._body_cost + len(pending.call.rows) * self._head_cost

    def _wanted_rows(self, pending: PendingCall) -> Frame:
        inputs = {value: get(pending.frame) for value, get in self._head_inputs.items()}
        # An output of one vector is one row.
        inputs = {value: tensor[:, None] if tensor.dim() == 2 else tensor for value, tensor in inputs.items()}
        tokens = max(tensor.shape[1] for tensor in inputs.values())
        rows = torch.tensor(list(pending.call.rows), dtype=torch.long)
        return {value: tensor[:1].expand(1, tokens, -1)[:, rows] for value, tensor in inputs.items()}


def _cost(ops: Sequence[Op]) -> int:
    """About how many multiplications a token takes."""
    return 1 + sum(op.inputs["weight"][0].type.count for op in ops if op.type == "linear")


def _segments(steps: Sequence[BoundOp]) -> list[_Segment]:
    ops = [step.op for step in steps]
    touches, in_use = touches_by_state(ops), {index for span in state_spans(ops) for index in span}
    shared = [
        index
        for index, step in enumerate(steps)
        if step.op.type == "linear" or gathered_matmul.is_fused(step.op)
        if index not in in_use and not step.op.inputs["x"][0].is_constant
    ]
    return [
        _Segment(
            steps[before + 1 : end],
            [state for state, places in touches.items() if any(before < place < end for place in places)],
            [state for state, places in touches.items() if before < places[-1] < end],
            steps[end] if end < len(steps) else None,
        )
        for before, end in zip([-1, *shared], [*shared, len(steps)], strict=True)
    ]


def _run_segment(segment: _Segment, pending: PendingCall, observe: Callable[[PendingCall, BoundOp], None]) -> None:
    frame = pending.frame
    if repetition := pending.call.repetition:
        for state in segment.states:
            frame[state].repeat(repetition)
    for step in segment.steps:
        step.execute(frame)
        observe(pending, step)
        step.release(frame)
    for state in segment.states:
        # The next call writes to the state before this one goes on.
        frame[state].detach_views(frame, list(frame))
    for state in segment.finished if pending.ends_run else ():
        frame[state].clear()


def _run_shared_product(
    product: BoundOp, batch: Sequence[PendingCall], observe: Callable[[PendingCall, BoundOp], None]
) -> None:
    (source,) = product.op.inputs["x"]
    inputs = [pending.frame[source] for pending in batch]
    if gathered_matmul.is_fused(product.op):
        (chosen,) = product.op.inputs["indices"]
        pairs = [gathered_matmul.by_row(pending.frame[source], pending.frame[chosen]) for pending in batch]
        inputs, owners = [x for x, _ in pairs], torch.cat([indices.flatten() for _, indices in pairs])
        rows = product.evaluate({source: _stacked(inputs)[:, None], chosen: owners})
    else:
        rows = product.evaluate({source: _stacked(inputs)})
    shapes = [x.shape[:-1] for x in inputs]
    for pending, shape, part in zip(batch, shapes, rows.split([shape.numel() for shape in shapes]), strict=True):
        product.store(pending.frame, part.view(*shape, rows.shape[-1]))
        observe(pending, product)
        product.release(pending.frame)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.unsqueeze(0).flatten(0, -2) for tensor in tensors])
