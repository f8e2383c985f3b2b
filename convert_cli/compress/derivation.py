"""Works out how a weight was made from the model's parameter, by following its deferred recipe."""

from dataclasses import dataclass
from typing import Any

import torch

from convert_cli.export.sections import model_path
from convert_cli.source.bases import Basis
from convert_cli.source.deferred import Derived, RowWise

aten = torch.ops.aten


@dataclass
class Derivation:
    """`package.metadata.Origin` says what the steps mean. `offset` is added to the parameter before all of them."""

    parameter: Any
    offset: float = 0.0
    transposed: bool = False
    centred: bool = False
    scale: float = 1.0
    basis: Basis | None = None
    first_row: int = 0

    @property
    def path(self) -> str:
        """Empty for a weight that does not come from a parameter."""
        return model_path(getattr(self.parameter, "path", ""))


def derivation(tensor: Any) -> Derivation:
    """Any other op is taken to keep the values and their order.

    If it does not, the gate finds the weight too far from its origin and leaves it out of the quantised reference.
    """
    found = Derivation(tensor)
    while not found.path:
        recipe = getattr(found.parameter, "recipe", None)
        if isinstance(recipe, RowWise) and any(isinstance(operand, Basis) for operand in recipe.args):
            found.parameter, found.basis, _ = recipe.args
            continue
        if not isinstance(recipe, Derived):
            break
        op, (found.parameter, *operands) = getattr(recipe.op, "overloadpacket", None), recipe.args
        if op in (aten.mul, aten.div) and not getattr(operands[0], "ndim", 0):
            found.scale *= float(operands[0]) if op is aten.mul else 1 / float(operands[0])
        elif op is aten.add and not getattr(operands[0], "ndim", 0):
            found.offset += float(operands[0])
        elif op is aten.slice and len(operands) > 1 and operands[0] == 0:
            found.first_row += range(len(found.parameter))[operands[1] :].start
        elif op is aten.permute:
            found.transposed ^= operands[0][-1] not in (-1, found.parameter.dim() - 1)
        elif op is aten.sub:
            found.centred = True
    return found
