import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from convert_cli.errors import InputError
from convert_cli.report import files
from tests.report.records import MARKUP, failing, passing, report, with_text

SAMPLE = Path(__file__).with_name("schema-1.json")


@pytest.mark.parametrize("name", ["report.txt", "report", "report.json.gz", ".json"])
def test_an_unknown_extension_is_refused(name):
    with pytest.raises(InputError, match=r"\.json, \.md, \.html or \.xml"):
        files.check(name)


@pytest.mark.parametrize(
    ("name", "start"), [("a.json", "{"), ("a.MD", "###"), ("a.b.xml", "<?xml"), ("a.html", "<!doctype html>")]
)
def test_the_extension_picks_the_form(name, start):
    assert files.render(report(passing()), Path(name)).lstrip().startswith(start)


def test_only_the_page_loads_a_heavy_library():
    script = """
import sys
from convert_cli.report import files
files.check("a.html")
assert not {"pydantic", "rich", "jinja2", "numpy"} & sys.modules.keys()
for name in ("a.json", "a.md", "a.xml"):
    files.render(files.load(sys.argv[1]), name)
assert not {"matplotlib", "torch"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script, SAMPLE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_json_is_strict_when_values_are_not_finite():
    text = files.render(report(failing(perplexity_change=-math.inf)), "a.json")
    (variant,) = json.loads(text, parse_constant=pytest.fail)["variants"]
    assert [variant[key] for key in ("mean_kl", "max_abs_diff", "perplexity_change")] == [
        "NaN",
        "Infinity",
        "-Infinity",
    ]


@pytest.mark.parametrize("record", [report(passing(), failing()), with_text(MARKUP), with_text("NaN")])
def test_json_reads_back_the_same(record, tmp_path):
    path = tmp_path / "a.json"
    path.write_text(files.render(record, path), encoding="utf-8")
    # NaN is not equal to itself, and its repr is.
    assert repr(files.load(path)) == repr(record)


def test_a_stored_schema_1_report_opens_and_keeps_its_fields():
    record = files.load(SAMPLE)
    good, bad = record.variants
    assert (record.verdict, good.mean_kl, bad.first_bad_op.kind) == ("fail", 2e-5, "overflow")
    assert math.isnan(bad.probes[1].positions[-1].kl)
    written, stored = json.loads(files.render(record, "a.json")), json.loads(SAMPLE.read_text())
    assert written.keys() >= stored.keys()
    assert written["variants"][0].keys() >= stored["variants"][0].keys()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"{", "is not JSON"),
        (b"\xff\xff\xff", "is not JSON"),
        (b"[]", "names no schema"),
        (b'{"schema": 3}', "has schema 3"),
        (b'{"schema": 1, "verdict": "maybe"}', "is not a report: verdict"),
    ],
)
def test_a_file_that_is_no_report_is_refused(content, message, tmp_path):
    if content:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        files.load(tmp_path / "a.json")
