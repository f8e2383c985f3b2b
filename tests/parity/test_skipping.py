"""A conversion proves the end of a long context without filling it, and still finds what only shows there."""

import pytest

import convert_cli
from convert_cli import tasks
from convert_cli.export import stateful_step, step
from convert_cli.package.bundle import Bundle
from convert_cli.parity import skipping
from convert_cli.progress import silent
from convert_cli.settings import GateOptions
from convert_cli.source.model import Source
from tests.parity.damage import Copy
from tests.parity.test_mutations import MUTATIONS

CONTEXT, END, FULL = 640, "Swift: end of the context", "Swift: full context"


def probes_of(report):
    return {probe.name: probe for probe in report.variants[0].probes}


@pytest.fixture(scope="module")
def good(tiny, tmp_path_factory):
    return convert_cli.convert(
        tiny("gemma3_text"), output=tmp_path_factory.mktemp("late") / "a.mlpackage", context=CONTEXT
    )


def end_probe_alone(source, bundle):
    gate = tasks.of(bundle.metadata.settings).gate(GateOptions(), silent)
    probes = tuple(probe for probe in gate.quick_probes(source, gate.probes(source, ()), bundle) if probe.gaps)
    results = gate.reference(source, probes)
    return lambda path: gate.check(Bundle.open(path), results, "fresh").variants[0]


@pytest.fixture(scope="module")
def judge(good, tiny):
    return end_probe_alone(Source.open(str(tiny("gemma3_text"))), Bundle.open(good.path))


def test_a_conversion_skips_to_the_last_position_and_verify_fills(good):
    probes = probes_of(good.report)
    assert good.passed and FULL not in probes
    assert (len(probes[END].positions), probes[END].positions[-1].index) == (80, CONTEXT - 1)
    assert {END, FULL} & probes_of(convert_cli.verify(good.path)).keys() == {FULL}


@pytest.mark.parametrize("name", [name for name in MUTATIONS if name != "the first slot's flag lost"])
@pytest.mark.sweep
def test_that_probe_alone_catches_each_damage(name, good, judge, tmp_path):
    MUTATIONS[name][0](package := Copy(good.path, tmp_path))
    assert judge(package.save()).verdict == "fail"


def positions_end_early(monkeypatch):
    whole = step.Step.position_ids
    monkeypatch.setattr(step.Step, "position_ids", lambda *given: whole(*given).clamp(max=CONTEXT - 40))


def the_start_is_forgotten(monkeypatch):
    class States(stateful_step.States):
        def __init__(self, *given):
            super().__init__(*given)
            self.windows[0] = CONTEXT - 240

    monkeypatch.setattr(stateful_step, "States", States)


@pytest.mark.parametrize("fault", [positions_end_early, the_start_is_forgotten])
def test_a_fault_that_shows_only_late_fails_and_is_reported_on_the_whole_text(fault, tiny, tmp_path, monkeypatch):
    fault(monkeypatch)
    done = convert_cli.convert(tiny("llama", num_hidden_layers=1), output=tmp_path / "a.mlpackage", context=CONTEXT)
    assert {failure.probe for failure in done.report.variants[0].failures} == {FULL}


def test_a_model_that_cannot_skip_passes_on_the_whole_text(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(skipping, "skip", lambda cache, gap: cache.no_such_method())
    done = convert_cli.convert(tiny("llama", num_hidden_layers=1), output=tmp_path / "a.mlpackage", context=CONTEXT)
    assert done.passed and FULL in probes_of(done.report)
