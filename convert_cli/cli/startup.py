"""Makes this process quicker, in ways that must not last in a program that uses the Python API."""

import ctypes
import gc
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from convert_cli.jobs import garbage

# Neither we nor our dependencies need these. coremltools and transformers import each one that is installed.
_OPTIONAL = ("executorch", "libsvm", "scipy", "sklearn", "tensorflow", "torchao", "torchaudio", "xgboost")
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, at the most to which it would raise them by itself.
_MALLOC = {-1: 64 << 20, -3: 32 << 20}


def prepare(arguments: Sequence[str]) -> None:
    gc.set_threshold(garbage.THRESHOLD)
    # Faulting fresh pages in for each tensor would take a tenth of the gate's time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, value in _MALLOC.items():
            mallopt(parameter, value)
    # coremltools always imports its tools for training, and with them most of torch.distributed.
    sys.modules["coremltools.optimize.torch"] = ModuleType("coremltools.optimize.torch")
    if "--trust-remote-code" not in arguments:
        sys.modules.update(dict.fromkeys(_OPTIONAL))  # type: ignore[arg-type]
