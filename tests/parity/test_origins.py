"""A compressed weight is traced back to its parameter, and the quantised reference takes it only if it is close."""

import dataclasses
from pathlib import Path

import pytest
import torch

from convert_cli import backends
from convert_cli.assemble.origins import origin_of
from convert_cli.export.constants import as_weight
from convert_cli.package.bundle import Bundle
from convert_cli.package.metadata import Origin
from convert_cli.parity import quantised_reference
from convert_cli.parity.format_1_origins import possible_origins
from convert_cli.progress import silent
from convert_cli.source import deferred
from convert_cli.source.model import Source

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1"


def test_the_steps_after_the_parameter_are_recorded_and_those_before_it_are_not():
    parameter = (as_weight(torch.randn(6, 8)) * 3).permute(1, 0)
    parameter.path = "model.head.weight"
    laid_out = parameter.permute(1, 0)
    weight = ((laid_out - deferred.mean_row(laid_out)) * 0.25)[2:4]
    assert origin_of("w", weight) == Origin("w", "head.weight", transposed=True, centred=True, first_row=2, scale=0.25)


def substituted(folder, bundle, scratch):
    """How far each parameter that the quantised reference changes is from the checkpoint's."""
    source = Source.open(str(folder))
    model, plain = source.load(), source.load()
    quantised_reference.substitute(model, bundle, scratch, silent)
    pairs = {name: (ours, plain.get_parameter(name)) for name, ours in model.named_parameters()}
    errors = {name: float((ours - theirs).norm() / theirs.norm()) for name, (ours, theirs) in pairs.items()}
    return {name: error for name, error in errors.items() if error}


@pytest.fixture(scope="module")
def split(converted):
    """GPT-2 stores its matrices transposed, and at this size they are split by rows as well."""
    return converted("gpt2", length=8, weights="int8", max_size=120_000)


@pytest.mark.parametrize("has_origins", [True, False], ids=["recorded", "as in format 1"])
def test_every_part_finds_its_place(has_origins, split, tiny, tmp_path):
    bundle = Bundle.open(split)
    origins = bundle.metadata.weight_origins
    assert origins.keys() == bundle.metadata.weight_errors.keys()
    assert any(origin.transposed and origin.first_row for origin in origins.values())
    if not has_origins:
        vars(bundle)["metadata"] = dataclasses.replace(bundle.metadata, weight_origins={})
        guesses = possible_origins(bundle.metadata, backends.at(split).decoded(bundle))
        assert all(origins[path] in possible for path, possible in guesses.items())
    errors = substituted(tiny("gpt2"), bundle, tmp_path)
    for path, origin in origins.items():
        assert errors[origin.parameter] == pytest.approx(bundle.metadata.weight_errors[path], rel=0.1)


def test_a_matrix_further_away_than_recorded_is_left_out(split, tiny, tmp_path):
    bundle, path = Bundle.open(split), "transformer.h.1.attn.c_proj.weight"
    assert path in substituted(tiny("gpt2"), bundle, tmp_path)
    bundle.metadata.weight_errors[path] /= 2
    assert path not in substituted(tiny("gpt2"), bundle, tmp_path)


def test_a_stored_package_of_format_1(tmp_path):
    bundle = Bundle.open(FORMAT_1 / "split.mlpackages")
    errors = substituted(bundle.path.parent / bundle.metadata.folder, bundle, tmp_path)
    assert errors and errors == pytest.approx(bundle.metadata.weight_errors, rel=0.01)
