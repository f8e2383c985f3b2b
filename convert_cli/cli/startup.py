"""Makes this process start quickly. None of it is done to a program that uses the Python API."""

import gc
import sys
from collections.abc import Sequence
from types import ModuleType

# Neither we nor our dependencies need these. coremltools and transformers import each one that is installed.
_OPTIONAL = ("executorch", "libsvm", "scipy", "sklearn", "tensorflow", "torchao", "torchaudio", "xgboost")


def prepare(arguments: Sequence[str]) -> None:
    # The libraries make over a million objects that live to the end, and the collector would scan them again and again.
    gc.set_threshold(3_000_000)
    # coremltools always imports its tools for training, and with them most of torch.distributed.
    sys.modules["coremltools.optimize.torch"] = ModuleType("coremltools.optimize.torch")
    if "--trust-remote-code" not in arguments:
        sys.modules.update(dict.fromkeys(_OPTIONAL))  # type: ignore[arg-type]
