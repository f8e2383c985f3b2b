"""Options that several commands share. Their values are checked where the Python API's are."""

from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from convert_cli import presets, settings


def _all(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def choice(flag: str, choices: Any, help: str) -> Callable[[Any], Any]:
    def complete(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
        return [name for name in choices if name.startswith(begun)]

    return click.option(flag, metavar="NAME", shell_complete=complete, help=help)


def complete_model(context: click.Context, parameter: click.Parameter | None, begun: str) -> list[CompletionItem]:
    named = [CompletionItem(name) for name in presets.shipped() if name.startswith(begun)]
    return named or [CompletionItem(begun, type="file")]


model = click.argument("model", shell_complete=complete_model)
package = click.argument("package", type=click.Path(readable=False))
revision = click.option("--revision", metavar="REV", help="The Hub model's branch, tag or commit.")
source = _all(
    revision,
    click.option("--subfolder", metavar="DIR", help="The folder inside MODEL that holds it."),
    click.option(
        "--base",
        metavar="MODEL",
        shell_complete=complete_model,
        help="The model to merge an adapter into, or none to ignore an adapter beside a model.",
    ),
    click.option("--tokenizer", metavar="MODEL", shell_complete=complete_model, help="Take the tokenizer from here."),
)

form = _all(
    choice(
        "--target",
        settings.TARGETS,
        "For Core ML: ios16, ios17, ios18 (the default), ios26, macos13, macos14, macos15 or macos26. "
        "For Core AI: ios27 or macos27.",
    ),
    click.option(
        "--context",
        type=int,
        metavar="N",
        help="Tokens that the stateful package holds (2048), or an embedding model's or classifier's longest length.",
    ),
    click.option("--length", type=int, metavar="N", help="Make a fixed-length package of N tokens, with no state."),
    click.option("--last-logits", is_flag=True, default=None, help="Return only the last position's logits."),
    click.option(
        "--static/--no-static",
        default=None,
        help="Make the form for the Neural Engine, with no flexible shape.",
    ),
    click.option("--max-size", metavar="SIZE", help="Write a folder of packages no larger than this, such as 1GB."),
    click.option("--images", is_flag=True, default=None, help="Convert the vision tower too. Writes a folder."),
    click.option("--image-tokens", type=int, metavar="N", help="Scale each image to take at most N tokens."),
    source,
)


def _pairs(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Any:
    if any("=" not in entry for entry in given):
        raise click.BadParameter("write it as PATTERN=FORMAT, such as '*embed*=int8'.")
    return tuple(tuple(entry.rsplit("=", 1)) for entry in given) or None


compression = _all(
    click.option(
        "--calibration",
        metavar="FILE",
        help="Text to add to the measuring of ranges, and to calibrate compression on; or none.",
    ),
    click.option("--bits", type=float, metavar="X", help="The budget for compression, in average bits per weight."),
    click.option(
        "--tensor-format",
        "tensor_formats",
        metavar="GLOB=FORMAT",
        multiple=True,
        callback=_pairs,
        help="Set the format of the weights that match. Repeatable.",
    ),
)

runtime = _all(
    choice(
        "--runtime",
        settings.RUNTIMES,
        "auto (Core ML on a Mac, else the simulator), simulator or coreml. "
        "For Core AI: auto, coreai or coreai-widened.",
    ),
    choice(
        "--compute-units", settings.COMPUTE_UNITS, "On Core ML: cpu-and-gpu (the default), cpu-only, cpu-and-ne or all."
    ),
)

gate = _all(
    click.option(
        "--prompts",
        type=click.Path(readable=False),
        metavar="FILE",
        help="Your own prompts: one per line, or JSON Lines.",
    ),
    click.option(
        "--report",
        "reports",
        type=click.Path(readable=False),
        metavar="FILE",
        multiple=True,
        help="Write a .json, .md, .html or .xml (JUnit) report. Repeatable.",
    ),
    runtime,
    click.option("--top-k", type=int, metavar="K", help="How many of the best tokens to compare. The default is 5."),
    click.option(
        "--max-kl",
        type=float,
        metavar="X",
        help="Limit on mean KL divergence: for each probe, or for compression's loss on each prompt.",
    ),
    click.option("--max-abs-diff", type=float, metavar="X", help="Limit on the difference in any logit."),
    click.option(
        "--max-drift", type=float, metavar="X", help="Limit on the error, as a fraction of the logits' spread."
    ),
    click.option("--min-argmax-agreement", type=float, metavar="X", help="Limit from 0 to 1, ties excused."),
    click.option("--min-top-k-overlap", type=float, metavar="X", help="Limit from 0 to 1, ties excused."),
    click.option("--min-cosine", type=float, metavar="X", help="Limit on each embedding's cosine with PyTorch's."),
    click.option(
        "--min-order", type=float, metavar="X", help="Limit from 0 to 1 on the order of neighbours or of documents."
    ),
    click.option("--tie-margin", type=float, metavar="X", help="A tie, as a fraction of the logits' spread."),
    click.option(
        "--max-reply-gap",
        type=float,
        metavar="X",
        help="Limit, in replies, on how much more probability PyTorch gives its token than the package's.",
    ),
)

verbose = click.option("--verbose", "-v", is_flag=True, help="Show the libraries' logs, and tracebacks.")
trust = click.option("--trust-remote-code", is_flag=True, help="Run Python code from the model's repository.")
