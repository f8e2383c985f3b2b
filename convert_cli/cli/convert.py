"""The options and the output of `convert MODEL`."""

from typing import Any

import click

from convert_cli import settings
from convert_cli.cli import console, options
from convert_cli.jobs.convert import convert
from convert_cli.package import filenames
from convert_cli.report import numbers
from convert_cli.version import __version__

_COMMANDS = """\b
Other commands, each with its own --help:
  verify PACKAGE           Check a package against PyTorch.
  compare MODEL            Build several variants, and compare them.
  generate PACKAGE         Stream text from a package, or chat with it.
  embed PACKAGE TEXT...    Print embeddings, scores or labels.
  inspect PACKAGE          Show what a package holds, and lint it.
  bench PACKAGE            On a Mac, check and time a package on Core ML.
  presets                  List the presets.

Exit status: 0 passed, 1 the gate failed, 2 bad usage or input, 3 could not convert or run.
"""


@click.command(epilog=_COMMANDS)
@options.model
@click.option("--output", "-o", type=click.Path(readable=False), help="The default is ./NAME.mlpackage or .coreai.")
@options.form
@options.choice("--precision", settings.PRECISIONS, "fp16 (the default) or fp32.")
@options.choice("--weights", settings.WEIGHT_FORMATS, "Compress the weights: int8, int4, lut6 or lut4.")
@options.compression
@click.option("--no-verify", is_flag=True, help="Skip the gate.")
@options.gate
@options.trust
@options.verbose
@click.version_option(__version__, prog_name="coreml-convert", message="%(prog)s %(version)s")
def command(model: str, no_verify: bool, **given: Any) -> int:
    """Convert a Hugging Face model to Core ML or Core AI, and check it against PyTorch.

    MODEL is a preset, a Hub id, a folder, or a preset file of your own.
    """
    with console.progress() as progress:
        done = convert(model, verify=not no_verify, progress=progress, **given)
    from convert_cli import tasks

    status = console.show(done.report) if done.report else 0
    facts = f"{numbers.size(done.bytes)}, {tasks.of(done.settings)}{'' if done.report else ', not verified'}"
    console.say(f"{'Wrote' if done.passed else 'Kept the failed package as'} {done.path} ({facts})")
    console.say(f"The tokenizer is in {filenames.tokenizer_of(done.path)}")
    console.say(f"The model card is {filenames.card_of(done.path)}")
    for note in done.notes:
        if not (done.report and note in done.report.notes):
            console.say(note)
    return status
