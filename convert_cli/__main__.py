"""Lets `python -m convert_cli` stand for `convert`."""

from convert_cli.cli.main import run

run()
