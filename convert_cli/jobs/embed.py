"""`convert embed PACKAGE TEXT...`: gives the vector, score or label that a package computes for each text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convert_cli import presets
from convert_cli.errors import InputError
from convert_cli.jobs import noise
from convert_cli.settings import GateOptions
from convert_cli.textfile import expanded

if TYPE_CHECKING:
    import numpy as np

    from convert_cli.jobs.embedder import Embedder


def embed(
    package: str | Path,
    texts: str | Iterable[str],
    *,
    query: str | None = None,
    prompt_name: str | None = None,
    truncate: bool = False,
    **options: Any,
) -> "np.ndarray":
    """A row for each text, or one row for a string: its embedding, its score for `query`, or its labels' scores.

    A text that the package has no room for is refused, unless `truncate` is set.
    """
    with opened(package, **options) as embedder:
        encoded = embedder.encode([texts] if isinstance(texts, str) else texts, query, prompt_name, truncate)
        rows = embedder.run(encoded)
    return rows[0] if isinstance(texts, str) else rows


@contextmanager
def opened(
    package: str | Path, *, verbose: bool = False, trust_remote_code: bool = False, **options: Any
) -> Iterator["Embedder"]:
    presets.refuse_unknown(options, ["runtime", "compute_units"])
    runtime = presets.pick(GateOptions, options)
    if not (path := expanded(package)).exists():
        raise InputError(f"{path} does not exist.", "Give the path of a .mlpackage folder.")
    with noise.libraries(verbose):
        from convert_cli.jobs.embedder import Embedder

        yield Embedder(path, runtime, trust_remote_code)
