"""A residual stream that passes 65504."""

import pytest
import torch

import convert_cli
from convert_cli.export import stream
from tests import tiny as checkpoints


def loud(kind, folder, pattern, factor):
    model = checkpoints.build(kind)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if any(part in name for part in pattern):
                parameter.copy_((parameter + 1) * factor if parameter.dim() == 1 else parameter * factor)
    return checkpoints.save(model, folder / kind)


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma2"])
def test_gemmas_gains_bound_the_stream_with_no_reference(kind, tmp_path):
    folder = loud(kind, tmp_path, ["post_attention_layernorm", "post_feedforward_layernorm"], 30_000)
    package = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", length=32, verify=False).path
    (variant,) = convert_cli.verify(package).variants
    assert variant.verdict == "pass"
    assert variant.layers[-1].reference_peak > 200_000 > 65_504 > variant.layers[-1].package_peak


def test_the_reference_bounds_a_stream_that_no_norm_does(tmp_path):
    folder = loud("llama", tmp_path, ["down_proj"], 40_000)
    (variant,) = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", length=32).report.variants
    assert variant.verdict == "pass"
    assert variant.layers[-1].reference_peak > 65_504


def test_without_the_rescaling_the_gate_names_the_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "rescale", lambda graph, peak: 1.0)
    folder = loud("gemma3_text", tmp_path, ["layers.2.post_feedforward_layernorm"], 40_000)
    done = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", length=32)
    (variant,) = done.report.variants
    assert done.path.name == "a.failed.mlpackage"
    assert variant.first_diverging_layer == 2
    assert (variant.first_bad_op.kind, variant.first_bad_op.module) == (
        "overflow",
        "model.layers.2.post_feedforward_layernorm",
    )
    assert "--precision fp32" in variant.advice[0]


def test_a_weight_that_fp16_cannot_hold_is_refused(tmp_path):
    folder = loud("llama", tmp_path, ["layers.1.mlp.up_proj"], 1e6)
    with pytest.raises(convert_cli.ConversionError, match=r"model.layers.1.mlp.up_proj.weight reaches .*\n.*fp32"):
        convert_cli.convert(folder, output=tmp_path / "a.mlpackage", length=8, verify=False)
