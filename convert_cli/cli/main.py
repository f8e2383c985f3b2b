"""Picks the command, and turns each kind of error into its exit status."""

import atexit
import difflib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import click

from convert_cli import presets
from convert_cli.cli import console, convert, options
from convert_cli.errors import Error, InputError
from convert_cli.jobs import garbage

_BAD_INPUT, _COULD_NOT, _INTERRUPTED = 2, 3, 130


class _Program(click.Group):
    """Any first word that is not a command belongs to the conversion."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in self.commands:
            return super().resolve_command(ctx, args)
        return "", convert.command, args

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        if incomplete.startswith("-"):
            return convert.command.shell_complete(ctx, incomplete)
        commands, models = super().shell_complete(ctx, incomplete), options.complete_model(ctx, None, incomplete)
        return commands + [item for item in models if not commands or item.type == "plain"]


class _Context(click.Context):
    @property
    def command_path(self) -> str:
        return super().command_path.rstrip()


convert.command.context_class = _Context
program = _Program(
    commands={name: import_module(f"convert_cli.cli.{name}").command for name in presets.COMMANDS},
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help", "-h"]},
)
for _command in (convert.command, *program.commands.values()):
    _command.context_settings["ignore_unknown_options"] = False


def main(arguments: Sequence[str], name: str = "convert") -> int:
    try:
        return program.main(arguments or ["--help"], name, standalone_mode=False) or (0 if arguments else _BAD_INPUT)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        return _fail(_BAD_INPUT, _mistyped(arguments) or error.format_message(), f"See `{path} --help`.")
    except click.Abort:
        return _fail(_INTERRUPTED, "Interrupted.")
    except SystemExit as stop:
        # Shell completion ends this way. So does a closed pipe, with the status that means a failed gate here.
        return _COULD_NOT if stop.code else 0
    except BaseException as error:
        if {"--verbose", "-v"} & set(arguments):
            traceback.print_exc()
        if _is_out_of_memory(error):
            return _fail(
                _COULD_NOT,
                "There is not enough memory.",
                f"Give a smaller --context: the gate runs a text that fills it. {getattr(error, 'next_step', '')}",
            )
        if isinstance(error, Error):
            return _fail(_BAD_INPUT if isinstance(error, InputError) else _COULD_NOT, error.cause, error.next_step)
        return _fail(_COULD_NOT, f"{type(error).__name__}: {error}", "--verbose shows where it happened.")


def _is_out_of_memory(error: BaseException | None) -> bool:
    """torch reports it as a RuntimeError, which one of our own errors may have wrapped."""
    if error is None:
        return False
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or _is_out_of_memory(error.__cause__)


def _mistyped(arguments: Sequence[str]) -> str | None:
    """A mistyped command is taken for a model, and then what follows it makes no sense."""
    nearest = difflib.get_close_matches(arguments[0], presets.COMMANDS, n=1)
    if nearest and nearest[0] != arguments[0] and not Path(arguments[0]).exists():
        return f"There is no command {arguments[0]!r}. Did you mean {nearest[0]}?"
    return None


def _fail(status: int, cause: str, next_step: str = "") -> int:
    with suppress(OSError, SystemExit):
        for number, line in enumerate(f"error: {cause}\n{next_step}".strip().split("\n")):
            console.say(line, "" if number else "bold red", stderr=True)
    return status


def run() -> NoReturn:
    gc.set_threshold(garbage.THRESHOLD)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = main(sys.argv[1:], "coreml-convert" if Path(sys.argv[0]).name == "coreml-convert" else "convert")
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Every file is closed by now, and taking the libraries' objects apart would cost seconds.
    os._exit(status)
