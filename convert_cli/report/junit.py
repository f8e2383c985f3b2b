"""The report as JUnit XML: a suite for each variant, and a case for each probe."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from convert_cli.parity.record import AnyVariant, Report
from convert_cli.report import replies, sentences, tables
from convert_cli.report.text import visible


def render(report: Report) -> str:
    root = Element("testsuites", name=visible(report.model))
    root.extend([_suite(report, variant) for variant in report.variants])
    _count(root)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _suite(report: Report, variant: AnyVariant) -> Element:
    # Many viewers drop properties, so the runtime is in the name too.
    name = visible(f"{report.model} {variant.name} on {report.runtime}")
    suite = Element("testsuite", name=name)
    properties = SubElement(suite, "properties")
    for key, value in {
        "runtime": sentences.runtime(report),
        "revision": report.revision,
        "package": variant.package,
        "limits": sentences.limits(variant),
        "version": report.version,
    }.items():
        if value:
            SubElement(properties, "property", name=key, value=visible(value))

    probes: Sequence[tables.AnyProbe] = variant.probes
    columns = tables.probes(variant, probes)
    answered = {reply.probe: reply for reply in variant.replies}
    for row, probe in enumerate(probes):
        case = SubElement(suite, "testcase", classname=name, name=visible(probe.name))
        if probe.verdict == "fail":
            _fail(case, variant, [sentences.failure(one) for one in variant.failures if one.probe == probe.name])
        lines = [f"{one.heading}: {one.cells[row]}" for one in columns]
        if reply := answered.get(probe.name):
            lines += [f"{side}'s reply: {shared}{rest}" for side, shared, rest in replies.sides(reply)]
            lines.append("".join(replies.parting(reply)))
        SubElement(case, "system-out").text = "\n".join(lines)
    failed = {probe.name for probe in variant.probes if probe.verdict == "fail"}
    others = [sentences.failure(one) for one in variant.failures if one.probe not in failed]
    if others or (variant.verdict == "fail" and not failed):
        _fail(SubElement(suite, "testcase", classname=name, name="package"), variant, others[:10])
    if notes := sentences.notes(report):
        SubElement(suite, "system-out").text = "\n".join(notes)
    _count(suite)
    return suite


def _fail(case: Element, variant: AnyVariant, broken: Sequence[sentences.Sentence]) -> None:
    lines = ["".join(line) for line in (*broken, *sentences.causes(variant))]
    failure = SubElement(case, "failure", type="parity", message=lines[0] if lines else "The gate failed.")
    failure.text = "\n".join([*lines, *map(visible, variant.advice)])


def _count(element: Element) -> None:
    element.set("tests", str(len(element.findall(".//testcase"))))
    element.set("failures", str(len(element.findall(".//failure"))))
    element.set("errors", "0")
