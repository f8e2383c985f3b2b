import unicodedata
from pathlib import Path
from typing import Any

import click

from convert_cli.cli import console, options
from convert_cli.jobs import noise
from convert_cli.presets import pick
from convert_cli.report.text import visible
from convert_cli.settings import GateOptions

_ENDINGS = {
    "context": "Stopped at the end of the package's context.",
    "limit": "Stopped at --max-new-tokens.",
}


@click.command()
@options.package
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, through the chat template.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, metavar="N", show_default=True)
@click.option(
    "--temperature", type=click.FloatRange(0, 100), default=0.0, metavar="T", help="Sample. The default, 0, is greedy."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Make the sampling repeatable.")
@options.runtime
@options.trust
@options.verbose
def command(package: str, prompt: str, runtime: str, compute_units: str, verbose: bool, **given: Any) -> int:
    """Stream text from a package."""
    chosen = pick(GateOptions, {"runtime": runtime, "compute_units": compute_units})
    with noise.libraries(verbose):
        from convert_cli.jobs.generate import generate

        ending = generate(Path(package), prompt, _emit, options=chosen, **given)
    click.echo()
    if ending in _ENDINGS:
        console.say(_ENDINGS[ending], "dim", stderr=True)
    return 0


def _emit(text: str) -> None:
    """A model can write escape sequences, which must not reach the terminal as such."""
    is_harmless = (char in "\n\t" or unicodedata.category(char) != "Cc" for char in text)
    click.echo("".join(c if keep else visible(c) for c, keep in zip(text, is_harmless, strict=True)), nl=False)
