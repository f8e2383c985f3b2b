"""MIL's ops on torch, by family. Importing a family registers its kernels."""

from convert_cli.simulator.kernels import (  # noqa: F401
    activation,
    compression,
    convolution,
    creation,
    elementwise,
    image,
    indexing,
    linear,
    normalization,
    reduction,
    reshaping,
    sampling,
    slicing,
)
