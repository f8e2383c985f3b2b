"""Chooses between Core ML and the simulator. Nothing heavy is imported until a runtime is opened."""

import platform
from typing import TYPE_CHECKING

from convert_cli.errors import InputError
from convert_cli.settings import COMPUTE_UNITS, RUNTIMES
from convert_cli.validation import suggestion

if TYPE_CHECKING:
    from convert_cli.calls import Runtime
    from convert_cli.package.reader import Package


# The macOS whose Core ML matches each iOS's.
_MACOS = {15: 12, 16: 13, 17: 14, 18: 15, 26: 26}


def choose_runtime(name: str, ios: int) -> str:
    """The runtime, "simulator" or "coreml", that `name` means on this machine for a package made for iOS `ios`."""
    if name not in RUNTIMES:
        raise InputError(f"There is no runtime called {name}.", suggestion(name, RUNTIMES))
    if name.startswith("coreai"):
        raise InputError(f"--runtime {name} is for a Core AI bundle.", "Leave it out, or give --target ios27.")
    if name == "simulator":
        return name
    release = platform.mac_ver()[0]
    major = int(release.partition(".")[0] or 0)
    # macOS 26 calls itself 16 to programs that were built for an earlier one.
    if (26 if major == 16 else major) >= _MACOS[ios]:
        return "coreml"
    if name == "auto":
        return "simulator"
    here = f"this Mac has {release}" if release else "this is not a Mac"
    raise InputError(
        f"Core ML needs macOS {_MACOS[ios]} or later to run this package, and {here}.", "Use `--runtime simulator`."
    )


def open_runtime(package: "Package", name: str = "auto", compute_units: str = "cpu-and-gpu") -> "Runtime":
    if compute_units not in COMPUTE_UNITS:
        raise InputError(
            f"There are no compute units called {compute_units}.", suggestion(compute_units, COMPUTE_UNITS)
        )
    if choose_runtime(name, package.ios) == "coreml":
        from convert_cli.runtime.coreml import CoreML

        return CoreML(package, compute_units)
    from convert_cli.simulator.simulator import Simulator

    return Simulator(package)
