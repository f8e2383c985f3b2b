"""Runs Python's garbage collector rarely during a job, since the libraries' million objects all live to its end."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLD = 3_000_000


@contextmanager
def collected_rarely() -> Iterator[None]:
    before = gc.get_threshold()
    # At zero the caller has turned the collector off.
    gc.set_threshold(before[0] and max(before[0], THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(*before)
