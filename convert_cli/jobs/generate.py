"""`convert generate PACKAGE [PROMPT]`: has a package write a reply."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convert_cli import presets
from convert_cli.chat.messages import Given, History
from convert_cli.chat.reply import Reply
from convert_cli.errors import InputError
from convert_cli.images import parts
from convert_cli.jobs import noise
from convert_cli.settings import GateOptions
from convert_cli.textfile import expanded
from convert_cli.validation import flag

if TYPE_CHECKING:
    from convert_cli.chat.generator import Generator

MAX_NEW_TOKENS = 256
# By option: its type, and its least and greatest value.
_NUMBERS: dict[str, tuple[Any, float, float]] = {
    "max_new_tokens": (int, 1, float("inf")),
    "temperature": (int | float, 0, 100),
    "seed": (int, 0, float("inf")),
}
_RUNTIME = ("runtime", "compute_units")


def generate(
    package: str | Path,
    prompt: str | None = None,
    *,
    chat: bool = False,
    system: str | None = None,
    messages: Given | None = None,
    images: parts.Given | Iterable[parts.Given] = (),
    on_text: Callable[[str], object] = lambda text: None,
    **options: Any,
) -> Reply:
    """Continues the prompt, or replies to it if `chat`, `system`, `messages` or `images` is given.

    `messages` is a list of messages, a dictionary with `messages` and other keys for the template, or a JSON file.
    `images` go before the prompt, each as a path, a file's bytes or a Pillow image. `on_text` gets each piece of text.
    """
    history = History.of(messages, system)
    shown = [parts.opened(image, "`images`") for image in ([images] if isinstance(images, parts.Given) else images)]
    if shown and prompt is None:
        raise InputError("There is no prompt for the images to go with.", "Give one, or put them in the messages.")
    if prompt is not None and not isinstance(prompt, str):
        raise InputError("The prompt must be text.", "Give a conversation as `messages`.")
    if prompt is None and not history.awaits_reply:
        raise InputError("There is nothing to reply to.", "Give a prompt, or messages that end with the user's.")
    with opened(package, **options) as generator:
        if prompt is None:
            return generator.reply(history, on_text)
        is_chat = chat or shown or history.messages
        return generator.reply(history.plus("user", prompt, shown) if is_chat else prompt, on_text)


@contextmanager
def opened(package: str | Path, *, verbose: bool = False, **options: Any) -> Iterator["Generator"]:
    presets.refuse_unknown(options, [*_NUMBERS, *_RUNTIME, "generation_config", "trust_remote_code"])
    for name, (kind, least, most) in _NUMBERS.items():
        value = options.get(name)
        if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most):
            span = f"a whole number of at least {least}" if kind is int else f"a number from {least} to {most}"
            raise InputError(f"{flag(name)} must be {span}, not {value!r}.")
    runtime = presets.pick(GateOptions, {name: options.pop(name, None) for name in _RUNTIME})
    with noise.libraries(verbose):
        from convert_cli.chat.generator import Generator

        options.setdefault("max_new_tokens", MAX_NEW_TOKENS)
        yield Generator(expanded(package), runtime, **options)
