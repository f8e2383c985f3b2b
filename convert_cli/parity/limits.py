"""The gate's limits for each kind of package. docs/gate.md gives the measurements behind them."""

import dataclasses

from convert_cli.parity.record import Limits
from convert_cli.settings import GateOptions, Settings, names

# No one position may have more than this many times the limit on mean KL, which a long probe would dilute.
POSITION_KL_FACTOR = 20

_FP16 = Limits(max_kl=1e-3, max_abs_diff=None, min_top_k_overlap=0.98, min_argmax_agreement=1.0, tie_margin=2**-7)
_FP32 = Limits(max_kl=1e-6, max_abs_diff=1e-3, min_top_k_overlap=1.0, min_argmax_agreement=1.0, tie_margin=2**-18)
# States are always fp16.
_FP32_STATEFUL = Limits(
    max_kl=1e-4, max_abs_diff=0.25, min_top_k_overlap=0.99, min_argmax_agreement=1.0, tie_margin=2**-9
)


def for_package(settings: Settings, options: GateOptions) -> Limits:
    defaults = _FP16 if settings.precision == "fp16" else _FP32_STATEFUL if settings.context else _FP32
    given = {name: getattr(options, name) for name in names(Limits) if getattr(options, name) is not None}
    return dataclasses.replace(defaults, **given)


def layer_noise(settings: Settings) -> float:
    """The relative error in a layer's output that rounding alone may explain."""
    return 5e-3 if settings.precision == "fp16" else 2e-3 if settings.context else 2e-5
