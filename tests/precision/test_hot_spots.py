"""Each model that fp16 cannot hold is repaired, and fails the gate if it is not."""

import pytest

import convert_cli
from convert_cli.jobs import planning
from convert_cli.package.bundle import Bundle
from convert_cli.precision import measuring, plan
from tests.precision import hot_spots


def convert(name, tmp_path, **options):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text(f"Ring{hot_spots.RARE} twice")
    folder = tmp_path / name if (tmp_path / name).exists() else hot_spots.write(name, tmp_path / name)
    output = tmp_path / ("a.mlpackage" + "s" * ("max_size" in options))
    return convert_cli.convert(folder, output=output, prompts=prompts, **options)


def kinds(done):
    return {repair.kind for repair in Bundle.open(done.path).metadata.repairs}


@pytest.fixture
def one_export(monkeypatch):
    """Exporting is most of a tiny conversion's time, and the plan works on a copy of the graph."""
    graphs, export = [], planning.exporting.export

    def cached(*args):
        graphs[:] = graphs or [export(*args)]
        return graphs[0]

    monkeypatch.setattr(planning.exporting, "export", cached)


@pytest.mark.parametrize("name", hot_spots.HOT_SPOTS)
@pytest.mark.sweep
def test_it_passes_with_its_repair_and_fails_without(name, tmp_path, monkeypatch, one_export):
    # Fixed shapes export quickest, so only what concerns a state gets a stateful package.
    has_state = name in (
        "values",
        "recurrent_state",
        "scores_of_rotary_channels",
        "attention_scores",
        "gains_of_queries_and_keys",
    )
    form = {"context": 24} if has_state else {"length": 24}
    done = convert(name, tmp_path, **form)
    assert done.passed, done.report.variants[0].failures
    assert hot_spots.HOT_SPOTS[name][-1] in kinds(done)
    assert "to fit 16 bits" in done.notes[0]

    monkeypatch.setattr(measuring, "measure", lambda *args: measuring.Measurements())
    monkeypatch.setattr(planning, "repair", lambda graph, *args: plan.Repaired(graph))
    try:
        assert not convert(name, tmp_path, **form).passed
    except convert_cli.ConversionError as error:
        assert "fp16 ends at 65504" in str(error)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("one_neuron", {"context": 24, "static": True, "max_size": "200kB", "last_logits": True}),
        ("attention_scores", {"context": 24, "static": True}),
        ("scores_of_rotary_channels", {"context": 24, "static": True, "weights": "int8"}),
        ("scores_of_rotary_channels", {"context": 24, "precision": "fp32"}),
        ("values", {"context": 24, "precision": "fp32"}),
        ("logit_offset_in_a_tied_head", {"length": 24, "target": "ios16", "weights": "int8"}),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_repairs_hold_in_other_forms(name, options, tmp_path):
    done = convert(name, tmp_path, **options)
    assert done.passed, done.report.variants[0].failures
    assert hot_spots.HOT_SPOTS[name][-1] in kinds(done)
