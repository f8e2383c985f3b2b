"""Fits palettes by weighted k-means, for all groups of rows at once. coremltools fits one group at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from convert_cli.compress.gptq import ColumnBlock, Rounder

_BINS = 1024
_ROUNDS, _MOVES = 24, 16
# Work of several passes is quickest on parts that stay in the processor's cache.
_CACHED_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Palettes:
    # `[groups, entries]`, each in rising order.
    entries: Tensor
    is_exact: bool = False

    def nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and the values that they stand for."""
        grouped = rows.reshape(len(self.entries), -1)
        codes, values = torch.empty(grouped.shape, dtype=torch.uint8), torch.empty(grouped.shape)
        for groups in _in_parts(grouped):
            found = _search(_borders(self.entries[groups]), grouped[groups])
            codes[groups], values[groups] = found, self.entries[groups].gather(1, found)
        return codes.view(rows.shape), values.view(rows.shape)

    def rounder(self, count: int) -> Rounder:
        """For the `count` rows that these palettes belong to."""

        def for_rows(rows: Tensor) -> Callable[[ColumnBlock], Tensor]:
            entries = self.entries if len(rows) == count else self.entries[rows * len(self.entries) // count]
            borders = _borders(entries)

            def rounded(values: Tensor) -> Tensor:
                return entries.gather(1, torch.searchsorted(borders, values.view(len(entries), -1))).view(-1)

            return lambda block: block.round_columns(block.aims, rounded)

        return for_rows

    def for_rows(self, first: int, count: int, height: int) -> "Palettes":
        """Before iOS 18 all rows share one palette."""
        return self

    @property
    def operands(self) -> dict[str, Tensor]:
        return {"palettes": self.entries}


def fit(rows: Tensor, group: int, bits: int, importance: Tensor, dtype: torch.dtype) -> Palettes:
    """`importance` weights each element's squared error, and broadcasts to `rows`."""
    values, size = rows.reshape(len(rows) // group, -1), 1 << bits
    if (found := recovered(values, size)) is not None:
        return Palettes(found.to(dtype).float(), is_exact=True)
    weights = importance.expand_as(rows).unflatten(0, (-1, group))
    parts = (_histogram(values[groups], weights[groups].flatten(1)) for groups in _in_parts(values))
    mass, moment, peaks = map(torch.cat, zip(*parts, strict=True))
    edges = torch.linspace(-1, 1, _BINS + 1, dtype=torch.float64)
    edges = edges * edges.abs()
    centres = torch.where(mass > 0, moment / mass, (edges[1:] + edges[:-1]) / 2)

    # With many entries, the best palette's density is the cube root of the data's. Lloyd's algorithm starts from that.
    density = (mass * edges.diff().square()).pow(1 / 3).cumsum(1)
    quantiles = density[:, -1:] * (torch.arange(size) + 0.5) / size
    entries = centres.gather(1, torch.searchsorted(density, quantiles).clamp_(max=_BINS - 1))
    bins = _Bins(centres, *(functional.pad(part.cumsum(1), (1, 0)) for part in (mass, moment)))
    for number in range(_ROUNDS):
        entries = bins.means(bins.cuts(entries), entries)[1]
        if number < _MOVES:
            entries = bins.moved(entries)
    return Palettes((entries.clamp_(-1, 1) * peaks).to(dtype).float().sort().values)


@dataclass(frozen=True)
class _Bins:
    """A histogram for each group. Masses and moments are running sums, from zero."""

    centres: Tensor
    masses: Tensor
    moments: Tensor

    def cuts(self, entries: Tensor) -> Tensor:
        """The first bin of each entry's cell, and the end of the last."""
        inner = torch.searchsorted(self.centres, _borders(entries))
        return functional.pad(functional.pad(inner, (1, 0)), (0, 1), value=_BINS)

    def means(self, cuts: Tensor, otherwise: Tensor) -> tuple[Tensor, Tensor]:
        """The mass and the mean between each two cuts."""
        mass = self.masses.gather(1, cuts).diff()
        return mass, torch.where(mass > 0, self.moments.gather(1, cuts).diff() / mass, otherwise)

    def moved(self, entries: Tensor) -> Tensor:
        """Merges two cells to split another, where that lowers the error.

        Lloyd's rounds alone never carry an entry across a gap, so outliers would be left with too few or too many.
        """
        cuts = self.cuts(entries)
        mass, means = self.means(cuts, entries)
        middles = torch.searchsorted(self.centres, means).clamp_(cuts[:, :-1], cuts[:, 1:])
        finer = torch.cat([torch.stack([cuts[:, :-1], middles], -1).flatten(1), cuts[:, -1:]], 1)
        half_mass, halves = self.means(finer, means.repeat_interleave(2, 1))
        gain, split = _merging_costs(half_mass, halves)[:, ::2].max(1, keepdim=True)
        costs, pairs = _merging_costs(mass, means), torch.arange(entries.shape[1] - 1)
        cost, pair = costs.masked_fill_((pairs == split) | (pairs + 1 == split), torch.inf).min(1, keepdim=True)
        merged = self.means(cuts.gather(1, torch.cat([pair, pair + 2], 1)), means.gather(1, pair))[1]
        values = torch.cat([merged, halves.gather(1, torch.cat([2 * split, 2 * split + 1], 1))], 1)
        changed = means.scatter(1, torch.cat([pair, pair + 1, split], 1), values).sort().values
        return changed.where(gain > cost, means)


def _merging_costs(mass: Tensor, means: Tensor) -> Tensor:
    """How much the squared error grows if two neighbouring cells share one entry."""
    left, right = mass[:, :-1], mass[:, 1:]
    return left * right / (left + right).clamp_(min=1e-300) * means.diff().square()


def _borders(entries: Tensor) -> Tensor:
    return (entries[:, 1:] + entries[:, :-1]) / 2


def _in_parts(grouped: Tensor) -> list[slice]:
    step = max(1, _CACHED_ELEMENTS // grouped.shape[1])
    return [slice(start, start + step) for start in range(0, len(grouped), step)]


def _search(borders: Tensor, values: Tensor) -> Tensor:
    """`torch.searchsorted` for 2**n - 1 borders. On long rows this is twice as fast, since it has no branch."""
    step = (borders.shape[1] + 1) // 2
    places = (values > borders[:, step - 1, None]).long().mul_(step)
    while step := step // 2:
        places.add_(values > borders[:, step - 1 :].gather(1, places), alpha=step)
    return places


def _histogram(values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A histogram of each group, relative to its peak.

    The bins get narrower towards zero, so that most values are still told apart when there is an outlier.
    """
    peaks = values.abs().amax(1, keepdim=True)
    relative = values / peaks.clamp(min=1e-30)
    bins = relative.abs().sqrt_().copysign_(relative).add_(1).mul_(_BINS / 2).long().clamp_(max=_BINS - 1)
    mass = torch.zeros(len(values), _BINS).scatter_add_(1, bins, importance)
    moment = torch.zeros(len(values), _BINS).scatter_add_(1, bins, relative.mul_(importance))
    return mass.double(), moment.double(), peaks


def recovered(values: Tensor, size: int) -> Tensor | None:
    """The groups' own values, if none has more than a palette holds."""
    if len(values[0, : 64 * size].unique()) > size:
        return None
    ordered = values.sort().values
    ranks = functional.pad((ordered.diff() > 0).cumsum(1), (1, 0))
    if ranks.max() >= size:
        return None
    return ordered[:, -1:].repeat(1, size).scatter_(1, ranks, ordered)
