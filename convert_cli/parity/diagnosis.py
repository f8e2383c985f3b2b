"""Says where a package departs from PyTorch: at which layer, and at which op a value stops being finite."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from convert_cli.calls import Run, Runtime, Watcher
from convert_cli.package.metadata import Metadata
from convert_cli.package.names import module_of
from convert_cli.parity import sketches
from convert_cli.parity.metrics import Metrics
from convert_cli.parity.record import BadOp, LayerResult
from convert_cli.source import bases
from convert_cli.tasks.probes import Probe, first_rows, prompt_rows

# A layer departs when its error is this many times the largest before it.
_JUMP = 3.0
_FEW_POSITIONS = 3


@dataclass(frozen=True)
class Diagnosis:
    layer: int | None = None
    bad_op: BadOp | None = None
    # The layers and ops were seen, and none stands out.
    is_unplaced: bool = False

    @property
    def overflows(self) -> bool:
        return self.bad_op is not None and self.bad_op.kind == "overflow"


class Sketched(Protocol):
    """Any task's reference. By layer, it has a sketch of the output for each row, and the largest magnitude."""

    @property
    def sketches(self) -> Mapping[str, torch.Tensor]: ...

    @property
    def peaks(self) -> Mapping[str, float]: ...


class LayerWatch:
    """Collects each layer's output from the runtime, to hold against a reference's."""

    def __init__(self, metadata: Metadata, probes: Sequence[Probe]) -> None:
        self._metadata, self._rows = metadata, [probe.rows() for probe in probes]
        self._drawn: dict[str, dict[tuple[int, int], torch.Tensor]] = defaultdict(dict)
        self._peaks: dict[str, list[float]] = defaultdict(list)

    def watchers(self) -> dict[str, Watcher]:
        return {value: self._watcher(module) for module, values in self._metadata.layers.items() for value in values}

    def _watcher(self, module: str) -> Watcher:
        def watch(run: int, call: int, hidden: torch.Tensor) -> None:
            self._peaks[module].append(sketches.peak(hidden))
            rows = self._rows[run][call]
            if hidden.dim() == 4 and hidden.shape[::2] == (1, 1):
                # A package for the Neural Engine holds it as `[1, channels, 1, tokens]`.
                hidden = hidden[:, :, 0].mT
            if rows and hidden.dim() > 2 and hidden.shape[-2] > rows[-1]:
                if self._metadata.stream_is_rotated:
                    hidden, rows = bases.rotate(hidden[..., list(rows), :], back=True), list(range(len(rows)))
                self._drawn[module][run, call] = sketches.sketch(hidden, 0, rows) / self._metadata.stream_scale

        return watch

    def errors(self, reference: Sketched) -> torch.Tensor:
        """The relative error by layer and row. It is empty unless both sides saw every layer."""
        errors = []
        for module in self._metadata.layers:
            parts, expected = self._drawn[module], reference.sketches.get(module)
            if expected is None or sum(map(len, parts.values())) != len(expected):
                return torch.zeros(0, 0)
            actual = torch.cat([parts[key] for key in sorted(parts)])
            errors.append((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30))
        # An output that is not finite gives NaN here. As an infinite error it sorts last, and spoils no median.
        return torch.stack(errors).nan_to_num(torch.inf, torch.inf) if errors else torch.zeros(0, 0)

    def results(self, reference: Sketched) -> tuple[LayerResult, ...]:
        return tuple(
            LayerResult(module, _rms(row), reference.peaks[module], float(torch.tensor(self._peaks[module]).max()))
            for module, row in zip(self._metadata.layers, self.errors(reference), strict=False)
        )


def _rms(errors: torch.Tensor) -> float:
    return float(errors.double().square().mean().sqrt())


def departures(errors: torch.Tensor, probes: Sequence[Probe], noise: float) -> list[int | None]:
    """For each probe, the first layer whose error jumps at most positions. `errors` is by layer and row.

    Rounding does make it jump at an odd position, so a probe that has very few takes the result of all the built-in
    ones that have very few.
    """

    def departure(rows: Sequence[int], before: float = 0.0) -> int | None:
        return _first_jump([float(layer[list(rows)].median()) for layer in errors], noise, before) if rows else None

    spans = list(zip(probes, prompt_rows(probes), strict=True))
    shared = departure([row for probe, rows in spans if len(rows) < _FEW_POSITIONS and not probe.line for row in rows])
    return [shared if len(rows) < _FEW_POSITIONS else departure(rows, probe.input_error) for probe, rows in spans]


def diagnose(
    runtime: Runtime,
    runs: Sequence[Run],
    probes: Sequence[Probe],
    failed: Collection[str],
    metrics: Metrics,
    errors: torch.Tensor,
    noise: float,
) -> Diagnosis:
    """`failed` names the probes. A few of their positions may be all that is wrong."""
    spans = {
        number: range(start, start + len(probe.positions))
        for number, (probe, start) in enumerate(zip(probes, first_rows(probes), strict=True))
        if probe.name in failed
    }
    rows = [row for span in spans.values() for row in span]
    layer = _first_jump([_rms(own[rows]) for own in errors], noise)
    # The probe to run again op by op: one with a NaN if there is any, and a short one.
    suspect = min(spans, key=lambda number: (bool(metrics[spans[number]].is_finite.all()), len(probes[number].ids)))
    bad_op = None
    if found := runtime.first_non_finite([runs[suspect]]):
        bad_op = BadOp(found.op, found.output, module_of(found.output), "nan" if found.is_nan else "overflow")
    return Diagnosis(layer, bad_op, is_unplaced=len(errors) > 0 and layer is None and not bad_op)


def _first_jump(errors: list[float], noise: float, before: float = 0.0) -> int | None:
    """`before` is the error of what the first layer is given."""
    for number, error in enumerate(errors):
        if error > max(noise, _JUMP * before):
            return number
        before = max(before, error)
    return None
