"""Every form shows a task's named figures, and says nothing of tokens' predictions."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from convert_cli.measures import Measure
from convert_cli.report import files, numbers, terminal
from tests.report.records import MARKUP, measured
from tests.report.test_markdown import structure


def shown(record, form):
    if form != "terminal":
        return files.render(record, f"a.{form}")
    with (console := Console(width=200)).capture() as captured:
        console.print(terminal.render(record))
    return captured.get()


@pytest.mark.parametrize("form", ["terminal", "md", "xml", "html"])
def test_each_form_has_the_figures(form):
    text = shown(measured(), form)
    assert all(words in text for words in ("cosine", "0.987", "neighbour order", "60.0%", "a cat"))
    assert not any(words in text for words in ("KL", "argmax", "perplexity", "tokens per second"))
    assert form == "terminal" or "cosine at least 0.9999" in text


def test_outside_text_stays_text():
    assert structure(shown(measured(MARKUP), "md")) == structure(shown(measured(), "md"))
    assert len(ElementTree.fromstring(shown(measured(MARKUP), "xml")).findall(".//failure")) == 1
    assert "<script" not in shown(measured(MARKUP, cosine=math.nan), "html")
    assert "\x1b" not in shown(measured(MARKUP), "terminal")


def test_json_is_strict_and_reads_back(tmp_path):
    (tmp_path / "a.json").write_text(text := shown(record := measured(cosine=math.nan), "json"))
    assert json.loads(text, parse_constant=pytest.fail)["variants"][0]["figures"]["cosine"] == "NaN"
    assert repr(files.load(tmp_path / "a.json")) == repr(record)


def test_a_stored_schema_2_report_opens():
    assert files.load(Path(__file__).with_name("schema-2.json")) == measured()


def test_a_similarity_is_never_rounded_up():
    assert [numbers.similarity(x) for x in (0.99999996, 0.999899, 0.5, 1 - 1e-15, 1, -0.25)] == [
        *("0.999999960", "0.99989", "0.50", "0.999999999", "1", "-0.25")
    ]


@pytest.mark.parametrize("kind", ["error", "similarity", "share"])
def test_nan_meets_no_limit_and_spoils_the_total(kind):
    measure = Measure("a", kind, 0.5)
    assert measure.allows(0.5)
    assert not measure.allows(math.nan)
    assert math.isnan(measure.total([0.5, math.nan, 0.5]))
