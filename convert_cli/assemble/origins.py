"""Records how a weight in a package was made from the model's parameter."""

from typing import Any

from convert_cli.compress.derivation import derivation
from convert_cli.package.metadata import Origin
from convert_cli.source.bases import Basis


def origin_of(value: str, tensor: Any) -> Origin:
    """`value` names the weight in the program."""
    made = derivation(tensor)
    basis = made.basis or Basis()
    gain = derivation(basis.gain)
    return Origin(
        value,
        made.path,
        made.transposed,
        made.centred,
        made.first_row,
        made.scale,
        gain=gain.path,
        gain_offset=gain.offset,
        whitened=basis.whitening is not None,
        rotated_columns=basis.rotated_columns,
        rotated_rows=basis.rotated_rows,
    )
