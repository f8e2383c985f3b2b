"""The patches reach into coremltools, so they hold for one release of it."""

from importlib.metadata import version

SUPPORTED = "9.0"

if (_installed := version("coremltools")) != SUPPORTED:
    raise ImportError(
        f"The patches were written for coremltools {SUPPORTED}, and {_installed} is installed.\n"
        f"Run `pip install coremltools=={SUPPORTED}`."
    )
