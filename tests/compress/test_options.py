"""Which options for compression are accepted, and how the others are refused."""

import subprocess
import sys

import pytest

from convert_cli.compress import options
from convert_cli.compress.options import Compression, check_length, check_target, read_calibration
from convert_cli.errors import InputError
from convert_cli.settings import WEIGHT_FORMATS


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weights": "in4"}, "Did you mean int4"),
        ({"weights": "fp16"}, "no weight format 'fp16'"),
        ({"bits": 3.9}, "at least 4"),
        ({"weights": "lut6", "bits": 5}, "at least 6"),
        ({"bits": float("nan")}, "at most 16"),
        ({"bits": "5"}, "must be a number"),
        ({"calibration": ""}, "empty text"),
        ({"tensor_formats": "*=int8"}, "pairs"),
        ({"tensor_formats": (("*",),)}, "pairs"),
        ({"tensor_formats": (("*", "int3"),)}, "no weight format 'int3'"),
    ],
)
def test_a_bad_choice_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        Compression(**{"weights": "int4"} | given)


def test_the_narrow_formats_are_calibrated_unless_told_otherwise():
    assert [name for name in WEIGHT_FORMATS if Compression(name).is_calibrated] == ["int4", "lut6", "lut4"]
    assert Compression("int8", "text.txt").is_calibrated
    assert not Compression("INT4", "none").is_calibrated


@pytest.mark.parametrize("compression", [Compression("int4"), Compression("lut4", tensor_formats=(("*", "int4"),))])
def test_int4_names_the_target_that_has_it(compression):
    check_target(compression, 18)
    with pytest.raises(InputError, match="--target ios18 or macos15, or one of int8, lut6, lut4"):
        check_target(compression, 17)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"\xff" * 2000, "not UTF-8"),
        (b"Hi" + b" " * 2000, "too short"),
        (b"a" * 5000, "limit"),
    ],
    ids=["missing", "binary", "short", "large"],
)
def test_a_calibration_file_that_cannot_serve_is_refused(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(options, "MOST_CALIBRATION_BYTES", 4096)
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(InputError, match=message):
        check_length(Compression("int4", "text"), read_calibration(str(tmp_path / "text")))


def test_the_options_import_without_torch():
    code = "import sys, convert_cli.compress.options; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
