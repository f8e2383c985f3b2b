"""Asks Core ML where it would run each op. This has been tested only on a stand-in."""

import platform
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import coremltools as ct
from coremltools.models import compute_device
from coremltools.models.compute_plan import MLComputePlan

from convert_cli.errors import ConversionError
from convert_cli.package.bundle import Bundle
from convert_cli.package.reader import Package
from convert_cli.runtime.selection import choose_runtime

_FIRST_MACOS = (14, 4)
_DEVICES = {
    compute_device.MLNeuralEngineComputeDevice: "Neural Engine",
    compute_device.MLGPUComputeDevice: "GPU",
    compute_device.MLCPUComputeDevice: "CPU",
}


def is_available(ios: int) -> bool:
    """Whether this machine has a plan for a package made for iOS `ios`."""
    release = tuple(int(number) for number in platform.mac_ver()[0].split(".") if number)
    return release >= _FIRST_MACOS and choose_runtime("auto", ios) == "coreml"


def placements(bundle: Bundle, compute_units: str) -> dict[str, Counter[str]]:
    """By device, how many ops of each kind. coremltools can ask only about the default function."""
    found: dict[str, Counter[str]] = {}
    for package in bundle.packages:
        units = ct.ComputeUnit[bundle.units_for(package, compute_units).upper().replace("-", "_")]
        try:
            for device, kind in _placed(package, units):
                found.setdefault(device, Counter())[kind] += 1
        except Exception as error:  # coremltools raises plain Exception
            raise ConversionError(f"Core ML could not plan {package.path}: {error}") from error
    return dict(sorted(found.items(), key=lambda entry: -entry[1].total()))


def _placed(package: Package, units: Any) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        compiled = ct.models.utils.compile_model(str(package.path), str(Path(folder, "model.mlmodelc")))
        plan = MLComputePlan.load_from_path(compiled, compute_units=units)
        for op in _walk(plan.model_structure.program.functions[package.default_function].block):
            # A name may start with its opset, as in "ios18.linear".
            kind = op.operator_name.rpartition(".")[2]
            if kind != "const" and not kind.startswith("constexpr_"):
                usage = plan.get_compute_device_usage_for_mlprogram_operation(op)
                yield _DEVICES.get(type(usage and usage.preferred_compute_device), "not stated"), kind


def _walk(block: Any) -> Iterator[Any]:
    for op in block.operations:
        yield op
        for inner in op.blocks:
            yield from _walk(inner)
