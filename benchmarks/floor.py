"""Reads a checkpoint, casts it to fp16 and writes it: the least that any converter must do. Prints the seconds.

python -m benchmarks.floor FOLDER OUT
"""

import os
import sys
import time
from pathlib import Path

import torch


def main(folder, output):
    began, piece = time.perf_counter(), torch.empty(1 << 21, dtype=torch.bfloat16)
    with output.open("wb") as target:
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as source:
                while size := source.readinto(piece.view(torch.uint8).numpy()):
                    target.write(piece[: size // 2].half().numpy())
        os.fsync(target.fileno())
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
