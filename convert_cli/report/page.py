"""The report as one HTML file, which has no script and loads nothing."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from convert_cli.parity.record import Report
from convert_cli.report import numbers, plots, replies, sentences, tables, text, views


def render(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("convert_cli.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        visible=text.visible, quoted=text.quoted, magnitude=numbers.magnitude, counted=numbers.counted
    )
    environment.tests["name"] = lambda part: isinstance(part, sentences.Name)
    environment.globals.update(replies=replies, sentences=sentences, tables=tables, series=plots.series, views=views)
    return environment.get_template("page.html").render(report=report, plots=plots.draw(report))
