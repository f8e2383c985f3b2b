"""Lists a plan's weights, and the formats that each may take."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convert_cli.compress import grids, palettes
from convert_cli.compress.derivation import derivation
from convert_cli.compress.options import UNCOMPRESSED, Compression
from convert_cli.compress.storage import Layout
from convert_cli.errors import InputError
from convert_cli.export import constants
from convert_cli.export.pipeline import Plan
from convert_cli.export.sections import model_path
from convert_cli.export.tables import unsplit
from convert_cli.source import deferred
from convert_cli.source.deferred import Deferred
from coreml_patches.rewriting import is_call

# For each format, the larger ones that a sensitive tensor may get instead. Palettes and blocks suit different
# processors, so a package never mixes them.
_LADDERS = {"int8": ("int8",), "int4": ("int4", "int8"), "lut6": ("lut6", "int8"), "lut4": ("lut4", "lut6", "int8")}
# coremltools leaves smaller tensors alone too. In a shorter row, such as a convolution's, the scale costs more than
# compression saves.
_LEAST_ELEMENTS, _LEAST_WIDTH = 2048, 16


@dataclass(frozen=True)
class Entry:
    path: str
    tensor: Tensor
    # The formats that the tensor may take, from the fewest bits to the most.
    formats: tuple[str, ...]


def weights_of(plan: Plan) -> dict[str, list[Tensor]]:
    return by_path(node for section in plan.sections for node in section.weights)


def check_patterns(graph: Graph, compression: Compression) -> None:
    """Refuses a mistyped --tensor-format before any long work. Large tables are not split yet."""
    pinned = tuple((unsplit(pattern), name) for pattern, name in compression.tensor_formats)
    weights = (node for node in graph.nodes if isinstance(constants.value(node), Deferred))
    entries(by_path(weights), replace(compression, tensor_formats=pinned))


def by_path(weights: Iterable[Node]) -> dict[str, list[Tensor]]:
    """A path has several tensors where the model uses one weight in several forms."""
    found: dict[str, list[Tensor]] = {}
    for node in dict.fromkeys(weights):
        found.setdefault(model_path(node.target), []).append(constants.value(node))
    return found


def is_matrix(tensor: Tensor) -> bool:
    """Whether it is a large matrix or a stack of them. At rank 4, its palettes would pass Core ML's rank of 5."""
    return tensor.dim() in (2, 3) and tensor.numel() >= _LEAST_ELEMENTS and tensor.shape[-1] >= _LEAST_WIDTH


def is_head(weight: Node) -> bool:
    """A model without a head has the mark on its embedding, which it only looks up."""
    is_marked = getattr(constants.value(weight), "is_head", False)
    return is_marked and any(is_call(user, torch.ops.aten.linear) for user in weight.users)


def is_added(weight: Node) -> bool:
    """Whether it is a matrix that the conversion computed. The gate could not put a rounded one into the model."""
    made = derivation(constants.value(weight))
    return weight.meta["val"].dim() == 2 and not made.path and torch.is_tensor(getattr(made.parameter, "recipe", None))


def lies_on_grid(matrix: Tensor) -> bool:
    """Whether a few of its rows look as quantisation-aware training leaves them."""
    count = deferred.row_count(matrix)
    sample = deferred.rows(matrix, torch.arange(0, count, max(1, count // 4))).float()
    return grids.lies_on_grid(sample, Layout("int4", tuple(matrix.shape), 18, torch.float32).block)


def is_already_rounded(matrix: Tensor) -> bool:
    """Whether a grid or a palette would hold it exactly."""
    if not is_matrix(matrix):
        return False
    rows = deferred.rows(matrix, len(matrix) // 32 * 16 + torch.arange(min(len(matrix), 16))).float()
    return lies_on_grid(matrix) or (bool(rows.any()) and palettes.recovered(rows.view(1, -1), 64) is not None)


def matrices(weights: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    return {path: forms[0] for path, forms in weights.items() if len(forms) == 1 and is_matrix(forms[0])}


def entries(weights: dict[str, list[Tensor]], compression: Compression) -> list[Entry]:
    found = matrices(weights)
    formats = dict.fromkeys(found, (*_LADDERS[compression.weights], UNCOMPRESSED))
    for pattern, name in compression.tensor_formats:
        matched = [path for path in (weights if name == UNCOMPRESSED else found) if _matches(path, pattern)]
        if not matched:
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", unsplit(path)) for path in found)
            raise InputError(f"No weight that can be compressed matches {pattern!r}.", f"There are {', '.join(kinds)}.")
        formats |= dict.fromkeys(matched, (name,))
    return [Entry(path, tensor, formats[path]) for path, tensor in found.items()]


def _matches(path: str, pattern: str) -> bool:
    return fnmatchcase(path, pattern) or fnmatchcase(unsplit(path), pattern)
