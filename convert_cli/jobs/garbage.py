"""The libraries make over a million objects that live to the end, and the collector would scan them again and again."""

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
