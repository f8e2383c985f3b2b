"""Palettes by weighted k-means, for all groups of rows at once. coremltools' k-means takes one group at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_BINS = 1024
_ROUNDS = 24


@dataclass(frozen=True)
class Palettes:
    # `[groups, entries]`, each in rising order.
    entries: Tensor
    is_exact: bool = False

    def nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and the values that they stand for."""
        grouped = rows.reshape(len(self.entries), -1)
        codes = torch.searchsorted(_borders(self.entries), grouped)
        return codes.to(torch.uint8).view(rows.shape), self.entries.gather(1, codes).view(rows.shape)

    def column_rounder(self, width: int) -> Callable[[int, Tensor], Tensor]:
        entries, borders = self.entries, _borders(self.entries)
        return lambda _, values: entries.gather(1, torch.searchsorted(borders, values.view(len(entries), -1))).view(-1)

    @property
    def operands(self) -> dict[str, Tensor]:
        return {"palettes": self.entries}


def fit(rows: Tensor, group: int, bits: int, importance: Tensor, dtype: torch.dtype) -> Palettes:
    """`importance` weights each element's squared error, and broadcasts to `rows`."""
    values, size = rows.reshape(len(rows) // group, -1), 1 << bits
    if (found := _recover(values, size)) is not None:
        return Palettes(found.to(dtype).float(), is_exact=True)
    mass, moment, peaks = _histogram(values, importance.expand_as(rows).reshape(values.shape))
    edges = torch.linspace(-1, 1, _BINS + 1, dtype=torch.float64)
    edges = edges * edges.abs()
    centres = torch.where(mass > 0, moment / mass, (edges[1:] + edges[:-1]) / 2)

    # The best fine quantiser has entries as dense as the cube root of the data, so Lloyd's rounds start there.
    density = (mass * edges.diff().square()).pow(1 / 3).cumsum(1)
    quantiles = density[:, -1:] * (torch.arange(size) + 0.5) / size
    entries = centres.gather(1, torch.searchsorted(density, quantiles).clamp_(max=_BINS - 1))
    masses, moments = (torch.nn.functional.pad(part.cumsum(1), (1, 0)) for part in (mass, moment))
    first, last = torch.zeros(len(values), 1, dtype=torch.int64), torch.full((len(values), 1), _BINS)
    for _ in range(_ROUNDS):
        cuts = torch.cat([first, torch.searchsorted(centres, _borders(entries)), last], 1)
        share = masses.gather(1, cuts).diff()
        entries = torch.where(share > 0, moments.gather(1, cuts).diff() / share, entries)
    return Palettes((entries.clamp_(-1, 1) * peaks).to(dtype).float().sort().values)


def _borders(entries: Tensor) -> Tensor:
    return (entries[:, 1:] + entries[:, :-1]) / 2


def _histogram(values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of values over their group's peak. Bins narrow towards zero, so that an outlier leaves the bulk enough."""
    peaks = values.abs().amax(1, keepdim=True)
    relative = values / peaks.clamp(min=1e-30)
    bins = relative.abs().sqrt_().copysign_(relative).add_(1).mul_(_BINS / 2).long().clamp_(max=_BINS - 1)
    mass = torch.zeros(len(values), _BINS).scatter_add_(1, bins, importance)
    moment = torch.zeros(len(values), _BINS).scatter_add_(1, bins, relative.mul_(importance))
    return mass.double(), moment.double(), peaks


def _recover(values: Tensor, size: int) -> Tensor | None:
    """The groups' own values, if none has more than a palette holds."""
    if len(values[0, : 64 * size].unique()) > size:
        return None
    ordered = values.sort().values
    ranks = torch.nn.functional.pad((ordered.diff() > 0).cumsum(1), (1, 0))
    if ranks.max() >= size:
        return None
    return ordered[:, -1:].repeat(1, size).scatter_(1, ranks, ordered)
