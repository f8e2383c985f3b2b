"""Takes a constant from the keys through the bias of their projection. That adds no op and changes no softmax.

It holds for the channels that reach attention unchanged. A rotary channel turns with the position, so it is left alone.
"""

from collections import ChainMap
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from convert_cli.export import constants
from convert_cli.export.interpreter import Interpreter, matrix_of
from convert_cli.precision import nodes
from convert_cli.precision.attention import Attention, RoundingTrial
from convert_cli.source.deferred import whole
from coreml_patches.rewriting import argument, become, is_call

aten = torch.ops.aten


def projection_of(attention: Attention) -> Node | None:
    """The linear layer from which only moves lead to some of the keys."""
    reached = nodes.upstream([attention.keys], lambda node: not nodes.is_move(node))
    found = [node for node in reached if is_call(node, aten.linear) and matrix_of(node)]
    return found[0] if len(found) == 1 and attention.ignores_shifts else None


def propose(trial: RoundingTrial) -> tuple[Tensor, Sequence[Tensor]] | None:
    """What to take from each output of the projection, and the keys that would result."""
    if (projection := projection_of(trial.attention)) is None:
        return None
    outputs = torch.stack(list(trial.values[projection])).flatten(0, -2)
    numbers, used_elsewhere = _follow_channels(trial, projection)
    # Slots that the call did not write hold zeros, and so does every channel that came some other way.
    slots = numbers if trial.attention.is_fused else numbers.mT
    written = slots[..., slots.movedim(-2, 0).flatten(1).any(1), :]
    if not (written == written[..., :1, :]).all():
        return None
    shift = torch.zeros(1 + outputs.shape[1])
    shift[written.unique()] = torch.cat([torch.zeros(1), outputs.median(0).values])[written.unique()]
    shift[used_elsewhere] = 0
    return shift[1:], [keys - shift[numbers] for keys in trial.keys]


def _follow_channels(trial: RoundingTrial, projection: Node) -> tuple[Tensor, Tensor]:
    """Sends each output's number, from 1, through the moves: those that arrive as keys, and those that go elsewhere."""
    attention = trial.attention
    like = trial.values[projection][0]
    numbered: dict[Node, Sequence] = {projection: [torch.arange(1.0, 1 + like.shape[-1]).expand_as(like).contiguous()]}
    elsewhere = [torch.zeros(1)]
    waiting = set(projection.users)
    while waiting:
        waiting.remove(node := min(waiting))
        if node < attention.scoring[0] and nodes.is_move(node):
            others = (x for x in node.all_input_nodes if x not in numbered and x in trial.values and nodes.is_float(x))
            zeros = {x: [torch.zeros_like(trial.values[x][0])] for x in others}
            numbered[node] = Interpreter(1).evaluate(node, ChainMap(numbered, zeros, trial.values))  # type: ignore[arg-type]
            waiting.update(node.users)
            continue
        operands: list = [*node.args[:1], *node.args[2:]] if node is attention.scoring[0] else node.all_input_nodes
        for held in (numbered[x][0] for x in operands if x in numbered):
            elsewhere += [part.unique() for part in ([held] if isinstance(held, Tensor) else held)]
    return numbered[attention.keys][0].long(), torch.cat(elsewhere).long()


def apply(projection: Node, shift: Tensor) -> None:
    bias = argument(projection, "bias")
    shifted = constants.as_weight(-shift if bias is None else whole(constants.value(bias)) - shift)
    path = str(bias.target) if bias else f"{projection.meta['module']}.bias"
    become(projection, aten.linear.default, *projection.args[:2], constants.add(projection, shifted, path))
