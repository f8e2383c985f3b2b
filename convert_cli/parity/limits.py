"""The gate's limits for each kind of package. docs/gate.md gives the measurements behind them."""

import dataclasses

from convert_cli import tasks
from convert_cli.compress.options import NO_CALIBRATION, most_loss
from convert_cli.package.metadata import Metadata
from convert_cli.parity.record import Limits
from convert_cli.settings import GateOptions, Settings, names

# A prompt's reply has this many tokens however many prompts there are, so that no prompt shortens another's.
REPLY_TOKENS = 64
_REPLY_GAP = 0.25

_FP16 = Limits(
    max_kl=1e-3, max_abs_diff=None, min_top_k_overlap=0.98, min_argmax_agreement=1.0, tie_margin=2**-4, max_drift=0.03
)
_FP32 = Limits(1e-6, 1e-3, 1.0, 1.0, tie_margin=2**-15, max_drift=1e-4)
# States are always fp16.
_FP32_STATEFUL = Limits(3e-5, None, 0.99, 1.0, tie_margin=2**-6, max_drift=8e-3)


def of_rounding(settings: Settings) -> Limits:
    limits = _FP16 if settings.precision == "fp16" else _FP32_STATEFUL if tasks.of(settings).has_states else _FP32
    return dataclasses.replace(limits, max_reply_gap=_REPLY_GAP)


def chosen(metadata: Metadata, options: GateOptions, is_compressed: bool) -> Limits:
    """The limits that the user can set: for a compressed package, those on its loss."""
    settings, defaults = metadata.settings, of_rounding(metadata.settings)
    if is_compressed and settings.weights:
        # A package without origins is of format 1 or another tool's, and is not held to what calibration achieves now.
        is_calibrated = bool(metadata.weight_origins) and metadata.recipe.get("calibration") != NO_CALIBRATION
        loss = most_loss(settings.weights, is_calibrated)
        defaults = Limits(loss, None, 0.0, 0.0, defaults.tie_margin, max_reply_gap=_REPLY_GAP)
    given = {name: value for name in names(Limits) if (value := getattr(options, name)) is not None}
    return dataclasses.replace(defaults, **given)


def layer_noise(settings: Settings) -> float:
    """The relative error in a layer's output that rounding alone may explain."""
    return 5e-3 if settings.precision == "fp16" else 2e-3 if tasks.of(settings).has_states else 2e-5
