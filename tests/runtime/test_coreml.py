"""The Core ML runtime against a stand-in for `MLModel`. Nothing here runs on Core ML."""

import inspect
import platform
import warnings
import weakref
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb

from convert_cli.calls import Call
from convert_cli.errors import ConversionError, InputError
from convert_cli.package.reader import Package
from convert_cli.runtime import coreml
from convert_cli.runtime.selection import choose_runtime, open_runtime
from convert_cli.settings import COMPUTE_UNITS
from convert_cli.simulator.simulator import Simulator
from tests.runtime.building import VOCABULARY, build, build_decoder, decoder_feed, tensor

REAL = ct.models.MLModel


class StandIn:
    """Takes only calls that the real class's signatures take, and computes with the simulator."""

    def __init__(self, *arguments, **options):
        self.options = inspect.signature(REAL).bind(*arguments, **options).arguments
        self.simulator = Simulator(Package.open(Path(self.options["model"])))
        self.function = self.simulator.package.function(self.options.get("function_name")).name

    def make_state(self):
        assert self.simulator.package.states
        return self.simulator.start()

    def predict(self, data, state=None):
        inspect.signature(REAL.predict).bind(self, data, state=state)
        package = self.simulator.package.signatures[self.function]
        assert type(data) is dict
        assert {name: array.dtype for name, array in data.items()} == {n: f.dtype for n, f in package.inputs.items()}
        assert (state is not None) == bool(package.states)
        results = (state or self.simulator.start()).predict(data, self.function)
        return {name: result.astype(np.float32) for name, result in results.items()}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return Package.open(build_decoder(tmp_path_factory.mktemp("decoder")))


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    monkeypatch.setattr(ct.models, "MLModel", StandIn)


def test_runs_keep_their_states_apart_and_give_the_wanted_rows(decoder, mac, monkeypatch):
    monkeypatch.setattr(coreml, "PIECE_ELEMENTS", 2 * VOCABULARY)
    runs = [[Call(decoder_feed(0, 4, seed), [0, 1, 3]), Call(decoder_feed(4, 1, seed), [0])] for seed in (0, 1)]
    runtime, fractions = open_runtime(decoder), []
    pieces = list(runtime.output_rows(runs, advance=fractions.append))
    assert (runtime.name, [len(piece) for piece in pieces], fractions[-1]) == ("coreml", [2, 1, 1] * 2, 1)
    torch.testing.assert_close(
        torch.cat(pieces), torch.cat(list(Simulator(decoder).output_rows(runs))), atol=0.01, rtol=0
    )
    assert runtime.first_non_finite(runs) is None


def test_a_package_without_states(tmp_path, monkeypatch):
    package = Package.open(build(tmp_path, lambda x: mb.abs(x=x, name="y"), [tensor(1)]))
    monkeypatch.setattr(ct.models, "MLModel", StandIn)
    assert coreml.CoreML(package).start().predict({"x": np.array([-2.0])})["y"] == 2


def test_a_static_package_of_format_1_shares_one_state_between_its_functions(mac):
    package = Package.open(Path(__file__).parents[1] / "stored/format-1/static.mlpackage")
    run = [
        Call({"inputIds": np.array([[9, 10, 11, 0]], np.int32), "position": np.array([0], np.int32)}, [2], "prefill"),
        Call({"inputIds": np.array([[12]], np.int32), "position": np.array([3], np.int32)}, [0], "decode"),
    ]
    runtime = open_runtime(package)
    actual, expected = (torch.cat(list(one.output_rows([run]))) for one in (runtime, Simulator(package)))
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
    assert [runtime.model(name).options["function_name"] for name in ("prefill", "decode")] == ["prefill", "decode"]


def test_core_ml_is_never_the_last_to_hold_an_input(decoder, mac, monkeypatch):
    held, predict = [], StandIn.predict

    def lingering(self, data, state=None):
        results = predict(self, data, state)
        REAL._update_float16_multiarray_input_to_float32(data)
        held.extend(data.values())
        return results

    monkeypatch.setattr(StandIn, "predict", lingering)
    for _ in range(3):
        open_runtime(decoder).start().predict(decoder_feed(0, 1))
    watched = list(map(weakref.ref, held))
    held.clear()
    assert len(watched) == 6 and all(reference() is not None for reference in watched)
    open_runtime(decoder).start().predict(decoder_feed(0, 1))
    assert all(reference() is None for reference in watched)


def test_compute_units(decoder, mac):
    units = [open_runtime(decoder, "coreml", name).model("main").options["compute_units"] for name in COMPUTE_UNITS]
    assert set(units) == set(ct.ComputeUnit)
    assert open_runtime(decoder).model("main").options["compute_units"] == ct.ComputeUnit.CPU_AND_GPU
    with pytest.raises(InputError, match="Did you mean cpu-only"):
        open_runtime(decoder, "coreml", "cpu-onl")


def test_a_refusal_that_coremltools_only_warns_of_is_an_error(decoder, mac, monkeypatch):
    warning = "You will not be able to run predict() on this Core ML model."
    assert warning in inspect.getsource(REAL)
    monkeypatch.setattr(StandIn, "__init__", lambda *_, **__: warnings.warn(f"{warning} Code -14", RuntimeWarning, 1))
    with pytest.raises(ConversionError, match=r"could not load .* Code -14"):
        open_runtime(decoder)


def test_a_failed_prediction_is_an_error(decoder, mac, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Error computing NN outputs")

    monkeypatch.setattr(StandIn, "predict", fail)
    with pytest.raises(ConversionError, match=r"could not run .* NN outputs"):
        open_runtime(decoder).start().predict(decoder_feed(0, 1))


@pytest.mark.parametrize(
    ("release", "ios", "has_coreml"),
    [
        ("", 16, False),
        ("14.7", 18, False),
        ("14.7", 17, True),
        ("15.0", 26, False),
        ("16.0", 26, True),
        ("26.1", 26, True),
    ],
)
def test_choice(monkeypatch, release, ios, has_coreml):
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), ""))
    assert choose_runtime("auto", ios) == ("coreml" if has_coreml else "simulator")
    assert choose_runtime("simulator", ios) == "simulator"
    if has_coreml:
        assert choose_runtime("coreml", ios) == "coreml"
    else:
        with pytest.raises(InputError, match=release or "not a Mac"):
            choose_runtime("coreml", ios)
