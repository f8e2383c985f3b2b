import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from convert_cli.parity.record import Failure
from convert_cli.report import markdown
from tests.report.records import MARKUP, failing, passing, probe, report, with_text

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def inlines(text):
    return [child for token in PARSER.parse(text) for child in token.children or ()]


def structure(text):
    """Everything but text and code spans."""
    tokens = [*PARSER.parse(text), *inlines(text)]
    return [
        (token.type, token.content if "html" in token.type else "")
        for token in tokens
        if token.type not in ("text", "code_inline")
    ]


def test_it_holds_the_verdict_the_table_and_the_failure():
    text = markdown.render(report(passing(), failing()))
    assert text.startswith("### Core ML parity: FAIL\n")
    assert "Runtime: simulator" in text
    assert "| `fp16` | 270.0 MB | 100% | 5/5 | 0.031 | 2.0e-05 | +0.12% | pass |" in text
    assert "- First op that overflowed: `pow` (output `pow_3`) in `model.layers.2.input_layernorm`." in text
    assert "- Convert with `--precision fp32`." in text


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.lists(st.sampled_from([*"`*_~|\\<>[]()!#-+=@$&:.1a \n", "``", "www.", "<b>", "---"])).map("".join))
@example(MARKUP)
@example("1. item")
@example("`a`` b`, @c `")
def test_outside_text_makes_no_markup(text):
    text = text if text.strip() else "a"
    rendered = markdown.render(with_text(text))
    assert structure(rendered) == structure(markdown.render(with_text("a")))
    # GitHub acts on these wherever they are not code.
    prose = " ".join(token.content for token in inlines(rendered) if token.type == "text")
    assert not re.search(r"[@#$]|www\.|://|:\w+:", prose)


@pytest.mark.parametrize("name", ["a|b", "a\\|b", "`a`", " a ", "a``b", "<b>"])
def test_a_name_in_a_table_reads_back_as_it_was(name):
    text = markdown.render(report(passing(probes=(probe(name),))))
    assert name in [token.content for token in inlines(text) if token.type == "code_inline"]


def test_a_huge_report_fits_a_comment_and_keeps_every_verdict():
    name = "語" * 300
    probes = tuple(probe(name, verdict="fail") for _ in range(100))
    failures = (Failure(name, name, 0, name),) * 100
    text = markdown.render(report(*(failing(f"v{n}", probes=probes, failures=failures) for n in range(12))))
    assert 30_000 < len(text.encode()) <= markdown.MAX_BYTES < 65_536
    assert all(f"| `v{n}` |" in text for n in range(12))
    assert text.count("<details>") == text.count("</details>")
    assert "left out" in text
    assert "left out" not in markdown.render(report(passing(), failing()))
