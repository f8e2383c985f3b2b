"""Turns MODEL and the options given with it into one request. Options override a preset."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from convert_cli.compress.options import NO_CALIBRATION, Compression, check_length, check_target, read_calibration
from convert_cli.errors import InputError
from convert_cli.parity import prompts
from convert_cli.settings import MOST_TOKENS, NO_BASE, GateOptions, Settings, names
from convert_cli.textfile import expanded, is_folder, read_text
from convert_cli.validation import suggestion

COMMANDS = ("verify", "compare", "generate", "embed", "inspect", "bench", "presets")

_FOLDER = Path(__file__).with_name("configs")
_MOST_BYTES = 1 << 20
_FLAT = "Each key takes one value, and [tensor_formats] maps patterns in quotes to formats."
# They say where the parts of a model are, when MODEL and its revision do not.
SOURCE_KEYS = ("subfolder", "base", "tokenizer")
_TEXT_KEYS = ("model", "description", "revision", *SOURCE_KEYS, "prompts", "calibration")
_TUNING = ("calibration", "bits", "tensor_formats")
_SETTINGS = [name for name in names(Settings) if name not in ("purpose", "image_recipe")]
_KEYS = tuple(dict.fromkeys([*_TEXT_KEYS, *_SETTINGS, *_TUNING, *names(GateOptions)]))


@dataclass(frozen=True)
class Request:
    # A Hub id or a folder.
    model: str
    revision: str | None
    settings: Settings
    gate: GateOptions
    # The rest of a `Compression`, whose format is the settings' or a variant's.
    tuning: dict[str, Any]
    # The format that the preset's own budget is for.
    budget_format: str | None = None
    # The keywords of `Source.open`.
    source: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What the result is called unless the user says otherwise."""
        return "-".join([Path(self.model).resolve().name, *PurePosixPath(self.source.get("subfolder", "")).parts])

    @property
    def files(self) -> list[str]:
        """What the job reads, and so must not write."""
        models = (self.model, self.source.get("base"), self.source.get("tokenizer"))
        return [path for path in (*models, self.gate.prompts, self.tuning.get("calibration")) if path]

    @cached_property
    def calibration_text(self) -> str | None:
        """It is read once, so that every stage sees the same text, and so that it may come from a pipe."""
        return read_calibration(self.tuning.get("calibration"))

    def compression(self, settings: Settings) -> Compression:
        tuning = self.tuning if self.budget_format in (None, settings.weights) else self.tuning | {"bits": None}
        return Compression(str(settings.weights), **tuning)

    def check_compression(self, variants: Sequence[Settings], probed: Sequence[prompts.Prompt] | None) -> None:
        """`probed` is None where nothing will be verified."""
        compressed = [settings for settings in variants if settings.weights]
        if self.tuning.keys() - {"calibration"} and not compressed and not self.settings.weights:
            raise InputError("--bits and --tensor-format belong to compression.", "Choose a format, as with --weights.")
        for settings in compressed:
            check_target(self.compression(settings), settings.ios)
        if (text := self.calibration_text) is not None and compressed:
            check_length(self.compression(compressed[0]), text)
            if probed is not None:
                prompts.check_held_out(probed, text)


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"), key=lambda path: path.stem)}


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, _MOST_BYTES)
    too_deep = InputError(f"{path} is nested too deeply to be a preset.", _FLAT)
    # tomllib takes time and memory that grow with the square of a dotted key's length.
    if re.search(r"""(\.[ \t]*+[\w"'-]++[ \t]*+){100}""", text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        # A word processor or a web page puts these in the place of spaces and straight quotes.
        odd = re.search("[\xa0\u2018\u2019\u201c\u201d]", text)
        mend = f"It holds a {unicodedata.name(odd[0]).lower()}: type a plain one instead." if odd else ""
        raise InputError(f"{path} is not valid TOML: {error}.", mend) from error


def read(path: Path) -> dict[str, Any]:
    written = _parse(path)
    entries: dict[str, Any] = {}
    for key, value in written.items():
        name = key.replace("-", "_")
        if name not in _KEYS:
            raise InputError(f"{path} has the unknown key {key!r}.", suggestion(name, _KEYS))
        if name in entries or (name in _TEXT_KEYS and not isinstance(value, str)):
            raise InputError(f"{key} in {path} must be given once{', in quotes' * (name in _TEXT_KEYS)}.")
        if _is_nested(value, levels=2 * (name == "tensor_formats")):
            raise InputError(f"{key} in {path} is nested too deeply.", _FLAT)
        entries[name] = value
    if not entries.get("model"):
        raise InputError(f"{path} names no model.", 'Add a line such as model = "owner/name".')
    # Paths are relative to the preset.
    for name in (name for name in ("model", "base", "tokenizer") if entries.get(name, NO_BASE) != NO_BASE):
        folder = path.parent / expanded(entries[name])
        if is_folder(folder) or _is_path(entries[name]):
            entries[name] = str(folder.absolute())
    for name in ("prompts", "calibration"):
        if entries.get(name, NO_CALIBRATION) != NO_CALIBRATION:
            entries[name] = str(path.parent / expanded(entries[name]))
    return entries


def _is_nested(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(_is_nested(x, levels - 1) for x in (value.values() if isinstance(value, dict) else value))


def resolve(model: str | Path, options: dict[str, Any]) -> Request:
    """An option that is None was not given."""
    refuse_unknown(options, _KEYS)
    given = {name: os.fspath(x) if isinstance(x, Path) else x for name, x in options.items() if x is not None}
    entries = _entries(str(model), is_path=isinstance(model, Path))
    if given.keys() & {"context", "length"}:
        entries |= {"context": None, "length": None}
    budget_format = None if "bits" in given else str(entries.get("weights", "")).lower() or None
    if "tensor_formats" in entries.keys() | given.keys():
        # The last pattern that matches wins, so the flags' come after the preset's.
        given["tensor_formats"] = _pairs(entries.get("tensor_formats", ())) + _pairs(given.get("tensor_formats", ()))
    entries |= given
    source = source_options(entries | {name: options[name] for name in SOURCE_KEYS if name in given})
    tuning = {name: entries[name] for name in _TUNING if name in entries}
    settings, gate = pick(Settings, entries), pick(GateOptions, entries)
    if settings.tokens > MOST_TOKENS:
        raise InputError(f"{settings.size_flag} is past the limit of {MOST_TOKENS:,} tokens.", "Give fewer.")
    return Request(_existing(entries["model"]), entries.get("revision"), settings, gate, tuning, budget_format, source)


def source_options(options: dict[str, Any]) -> dict[str, str]:
    """The keywords of `Source.open` for those of SOURCE_KEYS that are given. A model may be named as MODEL is."""
    found: dict[str, str] = {}
    for name, value in ((name, options[name]) for name in SOURCE_KEYS if options.get(name) is not None):
        if not isinstance(value, str | Path) or not str(value):
            raise InputError(f"--{name} must name a {'folder' if name == 'subfolder' else 'model'}, not {value!r}.")
        if name == "subfolder":
            inner = PurePosixPath(_unicode(str(value)))
            if inner.is_absolute() or ".." in inner.parts:
                raise InputError(f"--subfolder must lie inside the model, and {value} does not.")
            found |= {name: str(inner)} if inner.parts else {}
        elif (name, value) == ("base", NO_BASE):
            found[name] = NO_BASE
        else:
            try:
                named = _entries(str(value), is_path=isinstance(value, Path))
                found[name] = _existing(named["model"])
            except InputError as error:
                raise InputError(
                    f"--{name}: {error.cause}", error.next_step * ("--subfolder" not in error.next_step)
                ) from error
            found |= {f"{name}_revision": named["revision"]} if "revision" in named else {}
    return found


def _existing(model: str) -> str:
    if _is_path(model) and not is_folder(model):
        hub = re.fullmatch(r"([\w-][\w.-]*/[\w.-]+)/(.+)", model)
        mend = f"For a folder inside a Hub model, write {hub[1]} --subfolder {hub[2]}." if hub else ""
        raise InputError(f"The folder {model} does not exist.", mend)
    # The tokenizers library cannot open such a path, and a package cannot record it.
    _unicode(str(Path(model).resolve()) if is_folder(model) else model)
    return model


def _unicode(name: str) -> str:
    if re.search("[\ud800-\udfff]", name):
        raise InputError(f"{name!a} is not valid UTF-8.", "Rename it.")
    return name


def _pairs(formats: Any) -> tuple[Any, ...]:
    if not isinstance(formats, dict | list | tuple):
        raise InputError(f"tensor_formats must map patterns to formats, not be {formats!r}.")
    pairs = formats.items() if isinstance(formats, dict) else formats
    return tuple(tuple(pair) if isinstance(pair, list) else pair for pair in pairs)


def refuse_unknown(options: Iterable[str], known: Sequence[str]) -> None:
    for name in options:
        if name not in known:
            raise InputError(f"There is no option {name!r}.", suggestion(name, known))


def pick(kind: Any, entries: dict[str, Any]) -> Any:
    return kind(**{name: entries[name] for name in names(kind) if entries.get(name) is not None})


def _is_path(model: str) -> bool:
    return model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1


def _entries(model: str, is_path: bool) -> dict[str, Any]:
    path, preset = expanded(model), None if is_path else shipped().get(model.lower())
    if preset and any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise InputError(
            f"{model} is both a preset and a folder here.",
            f"Write ./{model} for the folder, or {read(preset)['model']} for the preset's model.",
        )
    if preset or (path.suffix.lower() == ".toml" and not path.is_dir()):
        return read(preset or path)
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{model} is a GGUF model.", "Convert the transformers model that it was made from.")
    if path.suffix == ".mlpackage":
        raise InputError(f"{model} is a Core ML package, not a model.", "To check it, run `convert verify` on it.")
    if path.is_file():
        raise InputError(f"{model} is a file.", "Give the model's folder, or a preset whose name ends in .toml.")
    if not model or (is_path and not path.is_dir()):
        raise InputError(f"The folder {model} does not exist.")
    if "/" not in model and not path.is_dir():
        for nearest in difflib.get_close_matches(model.lower(), [*shipped(), *COMMANDS], n=1):
            raise InputError(
                f"{model} is not a preset, a command or a folder.",
                f"Did you mean {nearest}? A Hub id is written owner/name.",
            )
    return {"model": str(path) if path.is_dir() else model}
