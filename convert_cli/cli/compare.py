from typing import Any

import click

from convert_cli.cli import console, options
from convert_cli.jobs.compare import DEFAULT_VARIANTS, compare


@click.command()
@options.model
@click.option("--variants", default=DEFAULT_VARIANTS, metavar="LIST", show_default=True, help="The variants to build.")
@options.form
@options.gate
@options.trust
@options.verbose
def command(model: str, **given: Any) -> int:
    """Build several variants, and compare them. No package is kept."""
    with console.progress() as progress:
        report = compare(model, progress=progress, **given)
    return console.show(report)
