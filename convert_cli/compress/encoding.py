"""Estimates what one tensor would lose in each layout, and compresses it, a few million weights at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from convert_cli.compress import grids, palettes
from convert_cli.compress.compressed_tensor import stored_bytes
from convert_cli.compress.gptq import GPTQ
from convert_cli.compress.storage import Layout
from convert_cli.compress.usage import Usage
from convert_cli.source import deferred

# GPTQ runs a step of Python for each column of a piece, so it is given many rows at a time.
_GPTQ_ELEMENTS, _GPTQ_ROWS = 1 << 23, 4096
_PLAIN_ELEMENTS = 1 << 19
_SAMPLED_GROUPS = 4
# Every row gets this much importance on top of its measured use, where an average row's use is 1. That protects the
# rows of tokens that the calibration text lacks.
_IDLE_ROW = 2.0

Code = grids.Grid | palettes.Palettes


class Encoder:
    def __init__(self, path: str, tensor: Tensor, usage: Callable[[int], Usage | None]) -> None:
        """`usage` gives that of a matrix by its number in the tensor, which may be a stack of experts."""
        self._path, self._tensor, self._usage = path, tensor, usage
        self._height, self._count = tensor.shape[-2], math.prod(tensor.shape[:-2])

    def sample(self, layout: Layout) -> Tensor:
        """A few whole groups of rows, from all over the tensor."""
        groups = deferred.row_count(self._tensor) // layout.group
        count = min(groups, _SAMPLED_GROUPS)
        firsts = (2 * torch.arange(count) + 1) * groups // (2 * count) * layout.group
        return self._rows((firsts[:, None] + torch.arange(layout.group)).flatten(), layout.dtype)

    def estimates(self, layouts: Sequence[Layout]) -> tuple[list[float], list[float] | None]:
        """For each layout, the squared relative error, and the KL divergence that it adds if that was measured."""
        rows = self.sample(layouts[0])
        codes = (_fit(layout, rows, torch.ones(rows.shape[1])) for layout in layouts)
        errors = torch.stack([(code.nearest(rows)[1] - rows).square().mean(0) for code in codes])
        errors /= rows.square().mean().clamp(min=1e-30)
        losses = []
        for number in range(self._count):
            if usage := self._usage(number):
                sizes = torch.cat([part.square().mean(1) for _, part in self._pieces(number, layouts[0], None)])
                losses.append(errors @ GPTQ(usage).costs * (usage.row_shares @ sizes))
        return errors.mean(1).tolist(), torch.stack(losses).sum(0).tolist() if losses else None

    def encode(self, layout: Layout, paths: Mapping[str, Path], advance: Callable[[int], None]) -> float:
        """Writes each operand to its path, and returns the relative error in the Frobenius norm.

        `advance` is called with the number of weights that each step has compressed.
        """
        squared_error = squared_weight = 0.0
        with ExitStack() as stack:
            files = {name: stack.enter_context(path.open("wb")) for name, path in paths.items()}
            for rows, values, operands in self._rounded(layout):
                squared_error += float(values.to(layout.dtype).float().sub_(rows).square_().sum())
                squared_weight += float(rows.square().sum())
                for name in operands.keys() & files.keys():
                    files[name].write(stored_bytes(layout, name, operands[name]))
                advance(rows.numel())
        return math.sqrt(squared_error / squared_weight) if squared_weight else 0.0

    def _rounded(self, layout: Layout) -> Iterator[tuple[Tensor, Tensor, dict[str, Tensor]]]:
        """Each piece's rows, their rounded values, and its part of the operands."""
        whole, block = None, layout.block if layout.format == "int4" else 1
        # Each piece must fill whole bytes. Experts of an odd height do not, so they are taken together and plainly.
        is_even = self._count == 1 or self._height % 4 == 0
        for number in range(self._count) if is_even else [None]:
            usage = None if number is None else self._usage(number)
            gptq = GPTQ(usage, block) if usage and not any(len(moment) % block for moment in usage.moments) else None
            columns = gptq.costs / gptq.costs.mean() if gptq else torch.ones(layout.shape[-1])
            shares = usage.row_shares / usage.row_shares.mean().clamp(min=1e-38) if usage else None
            # The second moments can be large, and GPTQ has all that it needs of them.
            del usage
            if is_first := whole is None and not layout.has_blocks:
                whole = self._for_whole_tensor(layout, columns)
            for first, rows in self._pieces(number, layout, gptq):
                if whole:
                    code = whole.for_rows(first, len(rows), self._height)
                elif gptq and layout.format == "int4":
                    code = grids.recovered(rows, block, layout.dtype) or grids.unchosen(rows, block, layout.dtype)
                else:
                    uses = 1 if shares is None else shares[first : first + len(rows), None] + _IDLE_ROW
                    code = _fit(layout, rows, columns * uses)
                codes, values = code.nearest(
                    gptq.round(rows, first, code.rounder(len(rows))) if gptq and not code.is_exact else rows
                )
                shared = code.operands if not whole else whole.operands if is_first and not first else {}
                yield rows, values, {"codes": codes, **shared}

    def _pieces(self, number: int | None, layout: Layout, gptq: GPTQ | None) -> Iterator[tuple[int, Tensor]]:
        """The rows of one matrix of the tensor, or of all. Each piece comes with the number of its first row."""
        # A piece holds whole groups and row blocks, and its codes fill whole bytes.
        unit, width = math.lcm(layout.group, 4, gptq.height if gptq else 1), layout.shape[-1]
        height = min(_GPTQ_ROWS, _GPTQ_ELEMENTS // width) if gptq else _PLAIN_ELEMENTS // width
        count = self._height * (self._count if number is None else 1)
        for index in torch.arange(count).split(max(1, height // unit) * unit):
            yield int(index[0]), self._rows(index + (number or 0) * self._height, layout.dtype)

    def _rows(self, index: Tensor, dtype: torch.dtype) -> Tensor:
        rows = deferred.rows(self._tensor, index).float()
        deferred.check_storable(self._path, self._tensor, torch.stack(rows.aminmax()).to(dtype))
        return rows

    def _for_whole_tensor(self, layout: Layout, importance: Tensor) -> Code:
        if layout.is_palette:
            step = math.ceil(self._tensor.numel() / _GPTQ_ELEMENTS)
            rows = self._rows(torch.arange(0, deferred.row_count(self._tensor), step), layout.dtype)
            return _fit(layout, rows, importance)
        peaks = torch.cat([rows.abs().amax(1) for _, rows in self._pieces(None, layout, None)])
        return grids.symmetric(peaks.view(-1, self._height).amax(0), layout.dtype)


def _fit(layout: Layout, rows: Tensor, importance: Tensor) -> Code:
    if layout.format == "int8":
        return grids.symmetric(rows.abs().amax(1), layout.dtype)
    if layout.format == "int4":
        return grids.search(rows, layout.block, layout.dtype)
    return palettes.fit(rows, layout.group if layout.has_blocks else len(rows), layout.bits, importance, layout.dtype)
