"""MIL's ops on torch, by family. Importing a family registers its kernels."""

from convert_cli.runtime.kernels import (  # noqa: F401
    activation,
    compression,
    creation,
    elementwise,
    indexing,
    layout,
    linear,
    normalization,
    reduction,
    slicing,
)
