"""Strings from prompts and models, made safe to show."""

import unicodedata

# Controls (ANSI escapes among them), format characters (bidi overrides), surrogates, private and unassigned
# code points, and line separators. These include everything that XML forbids.
_HIDDEN = frozenset({"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp"})
_LONGEST_TOKEN = 40


def visible(text: str) -> str:
    """The text on one line, with a Python escape for each character that would act or hide instead of showing."""
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char) in _HIDDEN else char for char in text
    )


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def quoted(token: str) -> str:
    """A token in quotes, so that its spaces show."""
    return '"' + visible(clipped(token, _LONGEST_TOKEN).replace("\\", "\\\\").replace('"', '\\"')) + '"'
