"""Says where a package departs from PyTorch, and what to try."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from convert_cli.package.metadata import Metadata
from convert_cli.package.names import module_of
from convert_cli.parity import sketches
from convert_cli.parity.probes import Probe
from convert_cli.parity.record import BadOp, LayerResult
from convert_cli.parity.reference import Reference
from convert_cli.runtime.interface import Run, Runtime, Watcher
from convert_cli.settings import Settings

# A layer departs when its error is this many times the largest before it.
_JUMP = 3.0
_FEW_POSITIONS = 3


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
            if rows and hidden.dim() > 2 and hidden.shape[-2] > rows[-1]:
                self._drawn[module][run, call] = sketches.sketch(hidden, 0, rows) / self._metadata.stream_scale

        return watch

    def errors(self, reference: Reference) -> torch.Tensor:
        """The relative error by layer and row. It is empty unless both sides saw every layer."""
        errors = []
        for module in self._metadata.layers:
            parts, expected = self._drawn[module], reference.sketches.get(module)
            if expected is None or sum(map(len, parts.values())) != len(expected):
                return torch.zeros(0, 0)
            actual = torch.cat([parts[key] for key in sorted(parts)])
            errors.append((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30))
        return torch.stack(errors) if errors else torch.zeros(0, 0)

    def results(self, reference: Reference) -> tuple[LayerResult, ...]:
        return tuple(
            LayerResult(module, _rms(row), reference.peaks[module], float(torch.tensor(self._peaks[module]).max()))
            for module, row in zip(self._metadata.layers, self.errors(reference), strict=False)
        )


def _rms(errors: torch.Tensor) -> float:
    return float(errors.square().mean().sqrt())


def departures(errors: torch.Tensor, spans: Sequence[slice], noise: float) -> list[int | None]:
    """For each probe's span, the first layer whose error jumps at most positions. `errors` is by layer and position.

    Rounding does make it jump at an odd position, so the probes that have very few are taken together.
    """
    few = [span for span in spans if span.stop - span.start < _FEW_POSITIONS]

    def departure(parts: Sequence[slice]) -> int | None:
        return _first_jump([float(row.median()) for row in torch.cat([errors[:, part] for part in parts], 1)], noise)

    shared = departure(few) if few else None
    return [shared if span.stop - span.start < _FEW_POSITIONS else departure([span]) for span in spans]


def first_diverging_layer(errors: torch.Tensor, noise: float) -> int | None:
    """For probes that failed, where a few positions may be all that is wrong."""
    return _first_jump(list(map(_rms, errors)), noise)


def _first_jump(errors: list[float], noise: float) -> int | None:
    before = 0.0
    for number, error in enumerate(errors):
        if math.isnan(error) or error > max(noise, _JUMP * before):
            return number
        before = max(before, error)
    return None


def first_bad_op(runtime: Runtime, run: Run) -> BadOp | None:
    found = runtime.first_non_finite([run])
    if found is None:
        return None
    return BadOp(found.op, found.output, module_of(found.output), "nan" if found.is_nan else "overflow")


def advice(settings: Settings, runtime: str, bad_op: BadOp | None, is_unplaced: bool) -> list[str]:
    steps = []
    if runtime == "coreml":
        steps.append("Verify with `--runtime simulator`. It names the layer, or shows that the file itself is right.")
    if settings.precision == "fp16" and bad_op and bad_op.kind == "overflow":
        steps.append("A value passed 65504, the end of fp16. Convert with `--precision fp32`.")
    elif settings.precision == "fp16":
        steps.append(
            "Run `convert compare` on the model. If fp32 passes, rounding is the cause: use `--precision fp32`."
        )
    if is_unplaced and not bad_op:
        steps.append("No layer stands out, so the error either builds up slowly or lies in the final norm or the head.")
    steps.append("If the package or the model was changed after the conversion, convert it again.")
    if settings.context:
        steps.append("Convert with `--length N`. If that passes, the fault is in how this model uses its cache.")
    if settings.static:
        steps.append("Both fp32 and `--length` need `--no-static`.")
    return steps


def advice_on_loss(budget: float | None) -> list[str]:
    more_bits = "raise `--bits`, or widen any `--tensor-format`"
    if budget:
        more_bits = f"`--bits {math.ceil(budget * 10) / 10:g}` should meet the limit"
    return [
        f"The conversion is right, and the compression loses too much: {more_bits}.",
        "Give `--calibration` text like your app's, or choose a wider format with `--weights`.",
        "If this loss is acceptable, raise `--max-kl`.",
    ]
