"""Warns when a model passes an iPhone's reported limits, and suggests flags. docs/iphone.md gives the sources."""

import dataclasses
from collections.abc import Iterator

from rich.filesize import decimal

from convert_cli import tasks
from convert_cli.device import neural_engine, untried
from convert_cli.device.memory import Estimate, estimate
from convert_cli.package.bundle import Bundle
from convert_cli.settings import DEFAULT_BITS, Settings

# ANEMLL, docs/convert.md.
PACKAGE_BYTES = 10**9
# An iPhone 15 Pro, without and with the entitlement (introlab/rtabmap#1446).
APP_BYTES, ENTITLED_APP_BYTES = 3 * 10**9, 6 * 10**9

_LEAST_TOKENS = 512
# A flag that saves less than this share of the memory is not worth its cost.
_LEAST_SAVING = 0.02


def notes(bundle: Bundle) -> tuple[str, ...]:
    memory = estimate(bundle)
    line = f"Estimated memory on a device: {decimal(memory.total)}"
    if memory.decompressed_total > memory.total:
        line += f", or {decimal(memory.decompressed_total)} with the weights decompressed"
    largest = max(package.bytes for package in bundle.all_packages)
    limits = warnings(largest, memory, bundle.metadata.settings)
    return f"{line}.", *limits, *neural_engine.notes(bundle), *untried.notes(bundle)


def warnings(package_bytes: int, memory: Estimate, settings: Settings) -> tuple[str, ...]:
    """A line for each limit that a model for iOS is past. `package_bytes` is the size of its largest package."""
    if not settings.target.startswith("ios"):
        return ()
    lines = []
    if package_bytes > PACKAGE_BYTES:
        lines.append(
            f"A package of {decimal(package_bytes)} is past the {decimal(PACKAGE_BYTES)} that an iPhone's "
            "Neural Engine is reported to take. Give --max-size 1GB."
        )
    if memory.total > APP_BYTES:
        lines.append(_too_much_memory(memory, settings))
    return tuple(lines)


def _too_much_memory(memory: Estimate, settings: Settings) -> str:
    limits = (
        f"The estimate is past the {decimal(APP_BYTES)} that an iPhone 15 Pro is reported to give an app "
        f"({decimal(ENTITLED_APP_BYTES)} with the increased-memory-limit entitlement)."
    )
    remedies = [(flags, total, f"about {decimal(total)}") for flags, total in _remedies(memory, settings)]
    plain, entitled = (
        next(((flags, size) for flags, total, size in remedies if total <= limit), None)
        for limit in (APP_BYTES, ENTITLED_APP_BYTES)
    )
    if memory.total <= ENTITLED_APP_BYTES:
        return f"{limits} It needs the entitlement{f', or {plain[0]} for {plain[1]}' if plain else ''}."
    if plain:
        return f"{limits} With {plain[0]} it would be {plain[1]}."
    if entitled:
        return f"{limits} With {entitled[0]} and the entitlement it would be {entitled[1]}."
    return f"{limits} No flags would make it fit."


def _remedies(memory: Estimate, settings: Settings) -> Iterator[tuple[str, int]]:
    """Flags, and the estimate with them. Those that cost the least accuracy come first."""
    flags, least = [], memory.total * _LEAST_SAVING
    if memory.logits - (one_row := memory.logits // memory.logit_rows) > least:
        flags.append("--last-logits")
        memory = dataclasses.replace(memory, logits=one_row, activations=memory.layer_activations)
    weights = _smaller_weights(memory, settings)
    tokens = settings.tokens
    while True:
        shorter = [f"--{tasks.of(settings).size_option} {tokens}"] * (tokens != settings.tokens)
        # The rest is taken to be in proportion to the tokens.
        rest = (memory.total - memory.weights) * tokens // settings.tokens
        for format_flags, size in weights:
            if chosen := [*flags, *format_flags, *shorter]:
                yield " ".join(chosen), size + rest
        if (tokens := tokens // 2) < _LEAST_TOKENS:
            return


def _smaller_weights(memory: Estimate, settings: Settings) -> list[tuple[list[str], int]]:
    count = sum(weights.count for weights in memory.formats.values())
    suited = tasks.of(settings).weight_formats
    names = [name for name in ("int8", "lut6", *["int4"] * (settings.ios >= 18), "lut4") if name in suited]
    # A format saves no memory where every weight is decompressed.
    names = [name for name in names if settings.ios >= 17 and name != settings.weights]
    sizes = {name: int(count * (DEFAULT_BITS[name] or 8) / 8) for name in names}
    smaller = [([f"--weights {name}"], size) for name, size in sizes.items() if size < memory.weights]
    return [([], memory.weights), *smaller]
