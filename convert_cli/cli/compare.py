from typing import Any

import click

from convert_cli.cli import console, options
from convert_cli.jobs.compare import Incomplete, compare


@click.command()
@options.model
@click.option(
    "--variants", metavar="LIST", help="Any of fp32, fp16, int8, int4, lut6 and lut4. The default is fp32,fp16."
)
@options.form
@options.compression
@options.gate
@options.trust
@options.verbose
def command(model: str, **given: Any) -> int:
    """Build several variants, and compare them. No package is kept."""
    try:
        with console.progress() as progress:
            report = compare(model, progress=progress, **given)
    except Incomplete as error:
        console.show(error.report)
        raise
    return console.show(report)
