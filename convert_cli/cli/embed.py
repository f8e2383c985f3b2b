"""The options and the output of `convert embed`."""

import json
from typing import Any

import click

from convert_cli.cli import console, options
from convert_cli.jobs.embed import opened


@click.command()
@options.package
@click.argument("texts", metavar="TEXT...", nargs=-1, required=True)
@click.option("--query", metavar="TEXT", help="For a reranker or a classifier: the first text of each pair.")
@click.option("--prompt-name", metavar="NAME", help="One of the model's own prompts, such as query or document.")
@click.option("--truncate", is_flag=True, help="Drop the end of a text that is too long, which is otherwise refused.")
@options.runtime
@options.trust
@options.verbose
def command(
    package: str, texts: tuple[str, ...], query: str | None, prompt_name: str | None, truncate: bool, **given: Any
) -> int:
    """Print each text's embedding, score or labels, as a line of JSON."""
    with opened(package, **given) as embedder:
        encoded = embedder.encode(texts, query, prompt_name, truncate)
        for number in (number for number, one in enumerate(encoded, 1) if one.was_cut):
            console.say(f"Text {number} is cut to {embedder.task.size:,} tokens.", stderr=True)
        labels = embedder.usage.labels
        for row in embedder.run(encoded):
            # numpy writes an fp32 number with the fewest digits that give it back.
            values = [float(str(value)) for value in row]
            has_names = labels and len(set(labels)) == len(values)
            click.echo(json.dumps(dict(zip(labels, values, strict=True)) if has_names else values))
    return 0
