"""What to try after a failure. Each step is given only where what was observed says that it can help."""

import math
from collections.abc import Collection, Iterator, Sequence

from convert_cli import tasks
from convert_cli.parity.diagnosis import Diagnosis
from convert_cli.parity.gate import History
from convert_cli.settings import Settings
from convert_cli.tasks.cached import LONG_DECODE

_USE_OURS = "Run `convert MODEL` to see whether a package of coreml-convert's passes."
ON_TOKENIZER = "Put back the tokenizer that was written with the package, under the same name, or convert again."


def on_fault(
    found: Diagnosis, failed: Collection[str], settings: Settings, runtime: str, history: History
) -> Iterator[str]:
    """`failed` names the probes."""
    has_states = tasks.of(settings).has_states
    fixed = "--target ios26 " * settings.is_core_ai + "--length N" + " --no-static" * settings.static
    if runtime == "coreml":
        yield "Verify with `--runtime simulator`. It names the layer, or shows that the file itself is right."
    if runtime == "coreai":
        yield "Verify with `--runtime coreai-widened`. It names the layer, or shows that the file itself is right."
    if history == "foreign":
        yield _USE_OURS
        return
    if history == "stored":
        yield "If the package or the model changed after the conversion, or an older version made it, convert it again."
    if found.overflows:
        yield (
            "A value passed 65504, the end of fp16, on text unlike that on which ranges were measured. "
            "Convert with `--calibration FILE`, where the file holds text like the failing probes'."
        )
        # A stateful package keeps its states in fp16 at any precision, so fp32 is no sure cure for one.
        if settings.precision == "fp16" and not has_states:
            yield "`--precision fp32` also avoids the overflow, in a package twice as large."
        return
    if set(failed) == {LONG_DECODE}:
        yield (
            "The recurrent states drift as tokens are fed one by one, because states are kept in fp16 at any "
            f"precision. Convert with a smaller `--context`, or with `{fixed}`, which needs no states."
        )
        return
    if found.is_unplaced:
        yield "No layer stands out, so the error either builds up slowly or lies in the final norm or the head."
    if settings.precision == "fp16":
        same = "the same options" + " and `--no-static`" * settings.static
        yield f"Run `convert compare MODEL` with {same}. Rounding fails only fp16, and a faulty conversion fails both."
    if has_states:
        yield f"If it fails at full precision and passes with `{fixed}`, the fault is in how it uses its cache."


def on_loss(budget: float | None, flags: Sequence[str], history: History) -> Iterator[str]:
    """`budget` is the bits per weight that should meet the limit, if known. `flags` set the limits that were broken."""
    more_bits = "raise `--bits`, or widen any `--tensor-format`"
    if budget:
        more_bits = f"`--bits {math.ceil(budget * 10) / 10:g}` should meet the limit"
    if history == "foreign":
        yield _USE_OURS
    else:
        yield f"The conversion is right, and the compression loses too much: {more_bits}."
        yield "Give `--calibration` text like your app's, or choose a wider format with `--weights`."
    if flags:
        yield f"If this loss is acceptable, raise {' and '.join(f'`{flag}`' for flag in flags)}."
