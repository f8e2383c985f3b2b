"""The compute plan comes from a stand-in built of coremltools' own classes. Nothing here runs on Core ML."""

import json
import math
import platform
import re
from pathlib import Path
from unittest import mock

import coremltools as ct
import pytest
from coremltools.models import compute_device, compute_plan

from convert_cli.device.memory import estimate
from convert_cli.package.bundle import Bundle
from convert_cli.package.reader import Package


@pytest.fixture(scope="module")
def folder(converted):
    return converted("llama", context=80, static=True, last_logits=True, max_size=200_000, weights="int8")


@pytest.fixture(autouse=True)
def not_a_mac(monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("", ("", "", ""), ""))


def block(names, *blocks):
    ops = [compute_plan.MLModelStructureProgramOperation({}, name, [], list(blocks), None) for name in names]
    return compute_plan.MLModelStructureProgramBlock([], ops, [])


def usage(op):
    engine, cpu = compute_device.MLNeuralEngineComputeDevice, compute_device.MLCPUComputeDevice
    kind = {"ios18.linear": engine, "ios18.gather": cpu}.get(op.operator_name)
    return kind and compute_plan.MLComputePlanDeviceUsage(object.__new__(kind), [])


@pytest.fixture
def core_ml(monkeypatch):
    """Plans each package as one op of each sort, in the default function alone. Returns the mock that loads plans."""
    sources = {}

    def compile_model(model, destination_path):
        assert destination_path.endswith(".mlmodelc")
        sources[destination_path] = Package.open(Path(model))
        return destination_path

    def load(path, compute_units):
        body = block(["while_loop"], block(["const", "ios18.constexpr_lut_to_dense", "ios18.linear", "ios18.gather"]))
        functions = {sources[path].default_function: compute_plan.MLModelStructureProgramFunction([], body)}
        plan = mock.create_autospec(compute_plan.MLComputePlan, instance=True)
        plan.model_structure = compute_plan.MLModelStructure(
            None, compute_plan.MLModelStructureProgram(functions), None
        )
        plan.get_compute_device_usage_for_mlprogram_operation.side_effect = usage
        return plan

    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    with (
        mock.patch.object(ct.models.utils, "compile_model", autospec=True, side_effect=compile_model),
        mock.patch.object(compute_plan.MLComputePlan, "load_from_path", autospec=True, side_effect=load) as loader,
    ):
        yield loader


def test_a_split_static_compressed_model(folder, cli):
    status, output, _ = cli("inspect", folder)
    count = len(list(folder.glob("*.mlpackage")))
    assert status == 0 and count > 1
    for fact in (f"in {count} packages", "[1, 64] in prefill", "[1, 1] in decode", "an estimated", "No known obstacle"):
        assert fact in output
    assert 8 < float(re.search(r"int8: .*, ([\d.]+) bits per weight", output)[1]) < 8.5
    assert "Compute plan" not in output


def test_one_part_alone(folder, cli):
    status, output, _ = cli("inspect", folder / "part-01.mlpackage")
    assert status == 0 and " outputs" in output


def test_what_the_functions_share_counts_once(folder):
    bundle = Bundle.open(folder)
    memory = estimate(bundle)
    on_disk = sum(file.stat().st_size for file in folder.rglob("weight.bin"))
    assert 0.9 * on_disk < memory.weights < on_disk
    assert memory.states == 4 * 2 * math.prod((1, 2, 80, 16)) * 2
    assert memory.logits == 2 * 320


def test_the_plan_covers_every_package(folder, core_ml, cli):
    count = len(list(folder.glob("*.mlpackage")))
    status, output, _ = cli("inspect", folder)
    assert (status, core_ml.call_args.kwargs["compute_units"]) == (0, ct.ComputeUnit.CPU_AND_NE)
    for device, kind in (("Neural Engine", "linear"), ("CPU", "gather"), ("not stated", "while_loop")):
        assert f"{device}: {count} ({count} {kind})" in output
    cli("inspect", folder, "--compute-units", "ALL")
    assert core_ml.call_args.kwargs["compute_units"] == ct.ComputeUnit.ALL


def test_a_refusal_by_core_ml_comes_after_the_facts(folder, core_ml, cli):
    core_ml.side_effect = RuntimeError("error code -14")
    status, output, errors = cli("inspect", folder)
    assert status == 3 and "Device memory" in output and "error code -14" in errors


@pytest.mark.parametrize(("units", "message"), [("all", "needs a Mac"), ("cpu-and-ane", "Did you mean cpu-and-ne?")])
def test_compute_units_that_cannot_serve(units, message, folder, cli):
    status, _, errors = cli("inspect", folder, "--compute-units", units)
    assert status == 2 and message in errors


def test_the_manifest_has_every_field_that_the_swift_example_decodes(folder):
    source = Path(__file__).parents[2] / "examples/generate/Sources/SplitModel/Manifest.swift"
    declared = re.findall(r"^ +let (\w+): [^=\n]+$", source.read_text(), re.MULTILINE)
    wanted = {re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name) for name in declared}
    keys = set()
    json.loads((folder / "manifest.json").read_text(), object_hook=keys.update)
    # Only a model that takes images has the last two.
    assert "stop_ids" in wanted and wanted <= keys | {"usage", "images"}


def test_the_metadata_has_every_key_that_the_swift_example_reads(folder):
    source = (Path(__file__).parents[2] / "examples/generate/Sources/SplitModel/Facts.swift").read_text()
    metadata = Bundle.open(folder).packages[0].metadata
    for name, held in (("metadata", metadata), ("settings", json.loads(metadata["coreml-convert.settings"]))):
        keys = set(re.findall(rf'{name}\["([^"]+)"\]', source))
        assert keys and keys <= held.keys()
