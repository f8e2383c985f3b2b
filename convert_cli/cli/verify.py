"""The options and the output of `convert verify`."""

from typing import Any

import click

from convert_cli.cli import console, options
from convert_cli.jobs.verify import verify

_FILE = click.Path(readable=False)


@click.command()
@options.package
@click.option(
    "--model",
    metavar="MODEL",
    shell_complete=options.complete_model,
    help="The default is the one in the package's metadata. Another tool's package needs it.",
)
@options.source
@click.option("--save-reference", type=_FILE, metavar="FILE", help="Also save PyTorch's results.")
@click.option("--reference", type=_FILE, metavar="FILE", help="Check against saved results, without the model.")
@options.gate
@options.trust
@options.verbose
def command(package: str, **given: Any) -> int:
    """Check a package against PyTorch."""
    with console.progress() as progress:
        report = verify(package, progress=progress, **given)
    return console.show(report)
