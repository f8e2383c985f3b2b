"""The names of a program's values. Each tells which PyTorch module its op came from."""

import re

_DOT, _END = "__", "___"


def name(module: str, kind: str, number: int) -> str:
    path = _DOT.join(re.sub(r"[\W_]+", "_", part, flags=re.ASCII).strip("_") for part in module.split("."))
    return f"{path}{_END}{kind}_{number}" if path[:1].isalpha() else f"{kind}_{number}"


def module_of(value: str) -> str | None:
    path, found, _ = value.partition(_END)
    return path.replace(_DOT, ".") if found else None


def is_within(value: str, module: str) -> bool:
    """Whether its op came from that module, or from one inside it. The empty path is the whole model's."""
    return not module or f"{module_of(value)}.".startswith(f"{module_of(name(module, '', 0))}.")


def is_internal(value: str) -> bool:
    """Whether `name` made it. The inputs and outputs that an app sees end in no number."""
    return value.rpartition("_")[2].isdigit()
