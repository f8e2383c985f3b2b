"""The options and the output of `convert compare`."""

from typing import Any

import click

from convert_cli.cli import console, options
from convert_cli.jobs.compare import Incomplete, compare


@click.command()
@options.model
@click.option(
    "--variants", metavar="LIST", help="Any of fp32, fp16, int8, int4, lut6 and lut4. The default is fp32,fp16."
)
@click.option("--output", "-o", type=click.Path(readable=False), metavar="FOLDER", help="Keep the packages there.")
@options.form
@options.compression
@options.gate
@options.trust
@options.verbose
def command(model: str, output: str | None, **given: Any) -> int:
    """Build several variants, compare them, and name the smallest that passes."""
    try:
        with console.progress() as progress:
            report = compare(model, output=output, progress=progress, **given)
    except Incomplete as error:
        console.show(error.report)
        raise
    if output:
        console.say(f"The packages are in {output}", stderr=True)
    return console.show(report)
