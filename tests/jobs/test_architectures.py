"""The whole job on tiny checkpoints. `make models` covers the other architectures."""

import pytest

import convert_cli
from tests.tiny import GEMMAS


@pytest.mark.parametrize("kind", GEMMAS)
@pytest.mark.sweep
def test_fixed_length(kind, tiny):
    fp32, fp16 = convert_cli.compare(tiny(kind), length=40).variants
    assert [probe.name for probe in fp16.probes][:3] == ["unpadded", "padded left", "padded right"]
    assert (fp32.verdict, fp16.verdict) == ("pass", "pass")
    assert (fp32.argmax_agreement, fp32.top_k_overlap) == (1, 1)
    assert fp32.max_abs_diff < 1e-3 < fp16.max_abs_diff
    assert max(probe.mean_kl for probe in fp16.probes) <= 1e-3


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "gemma3n_text", "gemma4", "llama", "mistral", "gpt2"])
@pytest.mark.sweep
def test_stateful(kind, tiny):
    for variant in convert_cli.compare(tiny(kind), context=64).variants:
        assert variant.verdict == "pass", variant.failures
        assert {probe.name.split(":")[0] for probe in variant.probes} >= {
            "Apple",
            "Swift",
            "vocabulary",
            "special tokens",
        }
        assert max(probe.mean_kl for probe in variant.probes) <= 1e-3
        assert max(probe.positions[-1].index for probe in variant.probes) == 63


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_late_positions_are_as_right_as_early_ones(kind, tiny, tmp_path):
    done = convert_cli.convert(tiny(kind), output=tmp_path / "a.mlpackage", context=3100)
    positions = max(done.report.variants[0].probes, key=lambda probe: probe.positions[-1].index).positions
    early, late = ([one.kl for one in positions if (one.index > 2048) == side] for side in (False, True))
    assert done.passed
    assert sum(late) / len(late) < 3 * sum(early) / len(early)


@pytest.mark.parametrize(("target", "length"), [("iOS16", 128), ("MACOS14", 128), ("ios26", None)])
def test_a_target_without_states_gets_a_fixed_length_package(target, length, tiny, tmp_path):
    done = convert_cli.convert(
        tiny("mistral", max_position_embeddings=160), output=tmp_path / "a.mlpackage", target=target
    )
    assert done.passed
    assert (done.settings.length, done.settings.context) == (length, None if length else 160)
    assert any("fixed-length" in note for note in done.notes) == bool(length)


@pytest.mark.parametrize("size", [{"length": 1}, {"length": 2}, {"context": 3}], ids=str)
def test_the_smallest_packages(size, tiny, tmp_path):
    assert convert_cli.convert(tiny("mistral"), output=tmp_path / "a.mlpackage", **size).passed
