"""`convert generate`: one reply, or a conversation in the terminal."""

import shlex
import signal
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from convert_cli.chat.messages import History
from convert_cli.chat.reply import Reply
from convert_cli.cli import console, options
from convert_cli.errors import InputError
from convert_cli.images.files import ImageFile
from convert_cli.jobs.generate import MAX_NEW_TOKENS, generate, opened
from convert_cli.report.text import visible

if TYPE_CHECKING:
    from convert_cli.chat.generator import Generator

_ENDINGS = {
    "context": "Stopped at the end of the package's context.",
    "limit": "Stopped at --max-new-tokens.",
}


@click.command()
@options.package
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, through the chat template.")
@click.option("--system", metavar="TEXT", help="The system prompt. It implies --chat.")
@click.option("--messages", type=click.Path(readable=False), metavar="FILE", help="The conversation so far, as JSON.")
@click.option(
    "--image",
    "images",
    type=click.Path(readable=False),
    metavar="FILE",
    multiple=True,
    help="Show a JPEG, PNG or WebP before the prompt. It implies --chat. Repeatable.",
)
@click.option("--max-new-tokens", type=int, default=MAX_NEW_TOKENS, metavar="N", show_default=True)
@click.option("--temperature", type=float, metavar="T", help="Sample. The default, 0, is greedy.")
@click.option("--generation-config", is_flag=True, help="Choose tokens as the model's generation_config.json says.")
@click.option("--seed", type=int, metavar="N", help="Make the sampling repeatable.")
@options.runtime
@options.trust
@options.verbose
def command(
    package: str,
    prompt: str | None,
    chat: bool,
    system: str | None,
    messages: str | None,
    images: tuple[str, ...],
    **given: Any,
) -> int:
    """Stream text from a package. With no PROMPT, hold a conversation."""
    history, shown = History.of(messages, system), list(map(ImageFile.read, images))
    if prompt is not None or history.awaits_reply:
        # The file is not read again, because it may be a pipe.
        earlier = {"messages": history.messages, **history.template_keys} if history.messages else None
        _end(generate(package, prompt, chat=chat, messages=earlier, images=shown, on_text=_emit, **given))
        return 0
    with opened(package, **given) as generator:
        if not generator.tokenizer.chat_template:
            raise InputError("A conversation needs a chat template, and the model has none.", "Give a PROMPT.")
        _converse(generator, history, shown)
    return 0


def _converse(generator: "Generator", history: History, shown: list[ImageFile]) -> None:
    """Each line of the input is a turn. On a terminal, the conversation outlives a refused or stopped turn.

    The images in `shown` go with the next turn.
    """
    is_terminal = sys.stdin.isatty()
    for line in _lines(is_terminal):
        if line == "/new":
            history, shown = history.instructions, []
            continue
        try:
            with _terminable():
                if line.startswith("/image "):
                    shown.append(ImageFile.read(_path(line.removeprefix("/image "))))
                    continue
                asked, shown = history.plus("user", line, shown), []
                kept = generator.trimmed(asked)
                if dropped := len(asked.messages) - len(kept.messages):
                    _note(f"The context is full, so the {dropped} oldest messages are forgotten.")
                _end(reply := generator.reply(kept, _emit))
            history = generator.with_reply(kept, reply)
        except (InputError, KeyboardInterrupt) as error:
            if not is_terminal:
                raise
            click.echo()
            _note(f"{error.cause if isinstance(error, InputError) else 'Stopped.'} That turn is forgotten.")


def _path(typed: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    with suppress(ValueError):
        if len(words := shlex.split(typed)) == 1:
            return words[0]
    return typed.strip()


def _lines(is_terminal: bool) -> Iterator[str]:
    if is_terminal:
        import readline  # noqa: F401  (it gives `input` line editing and a history)

        _note("/new starts again, /image FILE shows one, Ctrl-C stops a reply, and Ctrl-D or /exit ends.")
    # When the replies go to a file, the marker must not.
    marker = "> " if is_terminal and sys.stdout.isatty() else ""
    while True:
        try:
            line = input(marker).strip()
        except EOFError:
            click.echo(nl=bool(marker))
            return
        if line == "/exit":
            return
        if line:
            yield line


@contextmanager
def _terminable() -> Iterator[None]:
    """Elsewhere SIGTERM acts as Ctrl-C, which here would only stop the reply."""

    def abort(*_: object) -> None:
        raise click.Abort

    before = signal.signal(signal.SIGTERM, abort)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _end(reply: Reply) -> None:
    click.echo()
    if reply.ending in _ENDINGS:
        _note(_ENDINGS[reply.ending])


def _note(line: str) -> None:
    console.say(line, "dim", stderr=True)


def _emit(text: str) -> None:
    """A model can write escape sequences, which must not reach the terminal as such."""
    is_harmless = (char in "\n\t" or unicodedata.category(char) != "Cc" for char in text)
    click.echo("".join(c if keep else visible(c) for c, keep in zip(text, is_harmless, strict=True)), nl=False)
