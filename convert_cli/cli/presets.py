"""`convert presets`: lists the presets that ship with the program."""

import click

from convert_cli import presets


@click.command()
def command() -> int:
    """List the presets."""
    listed = {name: presets.read(path) for name, path in presets.shipped().items()}
    names, models = max(map(len, listed)), max(len(entry["model"]) for entry in listed.values())
    for name, entry in listed.items():
        click.echo(f"{name:{names}}  {entry['model']:{models}}  {entry['description']}")
    return 0
