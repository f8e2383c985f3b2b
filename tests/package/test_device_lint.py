"""Each pattern that is reported to fail on a device is found, and our own packages have none."""

from pathlib import Path

import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb

import convert_cli
from convert_cli.device import untried
from convert_cli.lint import device_rules
from convert_cli.lint.pipeline import lint
from convert_cli.package.bundle import Bundle
from convert_cli.package.reader import Package
from tests.runtime.building import build, editing, state, tensor

half = np.float16


def attend(x):
    return mb.scaled_dot_product_attention(query=x, key=x, value=x)


def write_and_ignore(x, cache):
    mb.coreml_update_state(state=cache, value=x)
    return mb.abs(x=x)


def first_columns(cache, count):
    return mb.slice_by_size(x=mb.read_state(input=cache), begin=[0, 0], size=[1, count])


def palette(x):
    weight = mb.constexpr_lut_to_dense(indices=np.zeros((4, 4), np.uint8), lut=np.ones((1, 1, 256, 1), half))
    return mb.linear(x=x, weight=weight)


def make_static(spec):
    """Gives the program the two functions of a static package."""
    description = spec.description
    for name in ("prefill", "decode"):
        spec.mlProgram.functions[name].CopyFrom(spec.mlProgram.functions["main"])
        description.functions.add(
            name=name, input=description.input, output=description.output, state=description.state
        )
    description.defaultFunctionName = "prefill"
    del spec.mlProgram.functions["main"], description.input[:], description.output[:], description.state[:]


ROW = [tensor(1, 32), state(1, 32)]
PATTERNS = {
    "large-heads": (attend, [tensor(1, 1, 2, 512)]),
    "fused-attention": (attend, [tensor(1, 1, 2, 256)], make_static),
    "flexible-fill": (lambda x: mb.fill_like(ref_tensor=x, value=half(0)), [tensor(1, None)]),
    "broadcast-select": (lambda x: mb.select(cond=mb.less(x=x, y=half(0)), a=x, b=half(1)), [tensor(1, 4)]),
    "constant-base": (lambda x: mb.pow(x=half(2), y=x), [tensor(4)]),
    "many-states": (
        lambda x, a, b, c: mb.concat(values=[x, *(mb.read_state(input=one) for one in (a, b, c))], axis=0),
        [*ROW, state(1, 32), state(1, 32)],
    ),
    "bare-update": (lambda x, y: mb.slice_update(x=x, update=y, begin=[0], end=[2]), [tensor(4), tensor(2)]),
    "unread-write": (write_and_ignore, ROW),
    "state-output": (lambda x, cache: (mb.abs(x=x), first_columns(cache, 8)), ROW),
    "stateful-prefill": (
        lambda x, cache: mb.concat(values=[x, first_columns(cache, 8), first_columns(cache, 16)], axis=1),
        ROW,
        make_static,
    ),
    "gpu-palettes": (palette, [tensor(None, 4)]),
}


@pytest.mark.parametrize(("rule", "report"), [rule[:2] for rule in device_rules._RULES], ids=lambda text: text[:16])
def test_each_rule_finds_its_pattern_and_names_its_source(rule, report, tmp_path):
    function, inputs, *changes = PATTERNS[rule]
    with editing(path := build(tmp_path, function, inputs)) as spec:
        for change in changes:
            change(spec)
    findings = set(device_rules.findings(Package.open(path)))
    assert {(finding.severity, finding.rule) for finding in findings} == {("warning", rule)}
    assert all(finding.message.endswith(report) and finding in lint(Package.open(path)) for finding in findings)


def test_stored_packages_get_warnings_and_no_error():
    for name in ("whole.mlpackage", "split.mlpackages"):
        findings = lint(Bundle.open(Path(__file__).parents[1] / "stored/format-1" / name).whole)
        assert findings and {finding.severity for finding in findings} == {"warning"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {"context": 64}),
        ("gemma4_text", {"context": 64}),
        ("gemma4_text", {"length": 24}),
        ("gemma4_text", {"context": 64, "max_size": 160_000}),
        ("mistral", {"context": 80, "static": True}),
        ("gemma4_text", {"context": 80, "static": True, "max_size": 400_000}),
        ("lfm2", {"context": 64}),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_our_packages_have_no_finding(kind, options, converted):
    bundle = Bundle.open(converted(kind, **options))
    assert lint(bundle.whole) == [] and untried.notes(bundle) == ()


@pytest.mark.parametrize(
    ("kind", "changes", "note"),
    [("llama", {"head_dim": 512}, ""), ("mixtral", {}, "This mixture"), ("mamba2", {}, "This hybrid")],
)
def test_large_heads_are_clean_and_forms_that_no_device_has_run_are_named(kind, changes, note, tiny, tmp_path):
    model = tiny(kind, num_hidden_layers=1, **changes)
    done = convert_cli.convert(model, output=tmp_path / "a.mlpackage", context=8, verify=False)
    bundle = Bundle.open(done.path)
    assert lint(bundle.whole) == [] and list(bundle.whole.states) == ["keyCache", "valueCache"]
    assert [line[: len(note)] for line in untried.notes(bundle)] == [note] * bool(note)
