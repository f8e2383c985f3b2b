"""The limit on a compressed package's loss goes by how it was made."""

import pytest

from convert_cli.package.metadata import Metadata, Origin
from convert_cli.parity import limits
from convert_cli.settings import GateOptions, Settings

ORIGINS = {"weight_origins": {"w": Origin("w", "w")}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [(ORIGINS, 0.15), (ORIGINS | {"recipe": {"calibration": "none"}}, 0.25), ({}, 0.25)],
    ids=["calibrated", "uncalibrated", "format 1"],
)
def test_only_a_calibrated_package_of_today_has_the_tight_limit(fields, expected):
    metadata = Metadata("model", None, None, "", Settings(length=8, weights="int4"), (), **fields)
    assert limits.chosen(metadata, GateOptions(), is_compressed=True).max_kl == expected
