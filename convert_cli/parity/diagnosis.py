"""Says where a package departs from PyTorch, and what to try."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from convert_cli.package.metadata import Metadata
from convert_cli.package.names import module_of
from convert_cli.parity import sketches
from convert_cli.parity.record import BadOp, LayerResult
from convert_cli.parity.reference import Reference
from convert_cli.runtime.interface import Run, Runtime, Watcher

# A layer departs when its error is this many times the largest before it.
_JUMP = 3.0


class LayerWatch:
    """Collects each layer's output from the runtime, and holds it against the reference's."""

    def __init__(self, metadata: Metadata, reference: Reference, runs: Sequence[Run]) -> None:
        self._metadata, self._reference, self._runs = metadata, reference, runs
        self._drawn: dict[str, dict[tuple[int, int], torch.Tensor]] = defaultdict(dict)
        self._peaks: dict[str, list[float]] = defaultdict(list)

    def watchers(self) -> dict[str, Watcher]:
        return {value: self._watcher(module) for module, value in self._metadata.layers if value}

    def _watcher(self, module: str) -> Watcher:
        def watch(run: int, call: int, hidden: torch.Tensor) -> None:
            self._peaks[module].append(sketches.peak(hidden))
            if module in self._reference.sketches and (rows := list(self._runs[run][call].rows)):
                self._drawn[module][run, call] = sketches.sketch(hidden, 0, rows) / self._metadata.stream_scale

        return watch

    def errors(self) -> torch.Tensor:
        """The relative error by layer and row. It is empty unless every layer was seen."""
        errors = []
        for module, _ in self._metadata.layers:
            if not (parts := self._drawn.get(module)):
                return torch.zeros(0, 0)
            expected = self._reference.sketches[module]
            actual = torch.cat([parts[key] for key in sorted(parts)])
            errors.append((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30))
        return torch.stack(errors) if errors else torch.zeros(0, 0)

    def results(self) -> tuple[LayerResult, ...]:
        return tuple(
            LayerResult(
                module, _rms(row), self._reference.peaks[module], float(torch.tensor(self._peaks[module]).max())
            )
            for (module, _), row in zip(self._metadata.layers, self.errors(), strict=False)
        )


def _rms(errors: torch.Tensor) -> float:
    return float(errors.square().mean().sqrt())


def first_diverging_layer(errors: torch.Tensor, noise: float) -> int | None:
    """`errors` is by layer and position, for the probes that failed."""
    before = 0.0
    for number, error in enumerate(map(_rms, errors)):
        if math.isnan(error) or error > max(noise, _JUMP * before):
            return number
        before = max(before, error)
    return None


def first_bad_op(runtime: Runtime, run: Run) -> BadOp | None:
    found = runtime.first_non_finite([run])
    if found is None:
        return None
    return BadOp(found.op, found.output, module_of(found.output), "nan" if found.is_nan else "overflow")


def advice(metadata: Metadata, runtime: str, bad_op: BadOp | None, layer: int | None, layers: int) -> tuple[str, ...]:
    is_half = metadata.settings.precision == "fp16"
    steps = []
    if runtime == "coreml":
        steps.append(
            "Verify with --runtime simulator: it names the layer, and tells a fault in the file from one in Core ML."
        )
    if is_half and bad_op and bad_op.kind == "overflow":
        steps.append("A value passed 65504, the end of fp16. Convert with --precision fp32.")
    elif is_half:
        steps.append("Run `convert compare` on the model. If fp32 passes, rounding is the cause: use --precision fp32.")
    if layers and layer is None and not bad_op:
        steps.append("No layer stands out, so the error either builds up slowly or lies in the final norm or the head.")
    steps.append("If the package or the model was changed after the conversion, convert it again.")
    if metadata.settings.context:
        steps.append("Convert with --length N. If that passes, the fault is in how this model uses its cache.")
    return tuple(steps)
