"""The migration for compressed packages of format 1, whose metadata does not record where each weight came from."""

import itertools
from collections.abc import Iterable

from convert_cli.package import names
from convert_cli.package.metadata import Metadata, Origin


def possible_origins(metadata: Metadata, results: Iterable[str]) -> dict[str, list[Origin]]:
    """Every origin that format 1 could have given each compressed weight, by the weight's path.

    It named a value after its path, added `.from_N` to the path of a part that starts at row N, and scaled only the
    weights that write or read the residual stream. The gate takes the origin that the weight is close to.
    """
    values, stream = {names.module_of(name): name for name in results}, metadata.stream_scale
    forms = list(itertools.product((False, True), dict.fromkeys((1.0, stream, 1 / stream))))
    found = {}
    for path in metadata.weight_errors:
        parameter, _, row = path.partition(".from_")
        value = values.get(names.module_of(names.name(path, "const", 0)), "")
        found[path] = [Origin(value, parameter, transposed, False, int(row or 0), scale) for transposed, scale in forms]
    return found
