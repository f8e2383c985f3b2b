"""Decides which sections go in which package, so that none is larger than a given size."""

from collections.abc import Callable, Sequence
from typing import Any

from convert_cli.assemble.joined_caches import BYTES_PER_CACHE
from convert_cli.assemble.stitch import Lowered, PlannedWeight
from convert_cli.errors import ConversionError, InputError
from convert_cli.export import held_caches
from convert_cli.export.sections import state_name

# Room for a package's manifest and metadata, which is at least the first figure and grows with each compressed weight.
# The last figure is room for each weight's record in the weight file.
_PACKAGE_BYTES, _ORIGIN_BYTES, _RECORD_BYTES = 16_000, 400, 256
# A cache that the caller holds is in the metadata, and is an input and an output of each function.
_HELD_CACHE_BYTES = 400
# A name takes at most this much more than its module's path, in which each dot becomes two characters.
_NAME_BYTES = 32


def partition(
    functions: Sequence[Lowered], most: int | None, size: Callable[[PlannedWeight], int], origins: int = 0
) -> list[list[range]]:
    """For each package, the sections of each function. Section 0 goes in all of them, and is not listed.

    `origins` is the number of compressed weights, all of which each package's metadata lists.
    """
    if most is None:
        return [[range(1, len(function.templates)) for function in functions]]
    caches = len(held_caches.find(functions[0].plan.output.graph))
    reserved = max(_PACKAGE_BYTES, origins * _ORIGIN_BYTES) + caches * _HELD_CACHE_BYTES
    parts = _fill(functions[0], most, size, len(functions), reserved)
    return [
        list(row) for row in zip(parts, *(_follow(other, functions[0], parts) for other in functions[1:]), strict=True)
    ]


def _fill(
    function: Lowered, most: int, size: Callable[[PlannedWeight], int], copies: int, reserved: int
) -> list[range]:
    """Fills the packages in order, each with as many sections as fit. The CPU's sections get packages of their own."""
    costs = [
        {weight.key: size(weight) + _RECORD_BYTES for weight in weights.values()}
        | {key: count * copies for key, count in _program_bytes(function, number).items()}
        for number, weights in enumerate(function.weights)
    ]
    sections, allowed, parts, start = function.plan.sections, _boundaries(function), [], 1
    while start < len(costs):
        # Any package may have to repeat the first section, and the sections that hold caches shared between layers.
        repeated = (number for number in range(start) if not number or sections[number].is_shared_cache)
        held, stop = {key: cost for number in repeated for key, cost in costs[number].items()}, None
        for number in range(start, len(costs)):
            held |= costs[number]
            needed = sum(held.values()) + reserved
            if number + 1 in allowed:
                if needed > most:
                    break
                stop = number + 1
                if stop < len(sections) and sections[stop].place != sections[number].place:
                    break
        if stop is None:
            raise InputError(
                f"--max-size is {most / 1e6:g} MB, and a part that cannot be cut takes {needed / 1e6:.3g} MB.",
                "Give a larger size, or fewer bits with --weights or --bits.",
            )
        parts.append(range(start, stop))
        start = stop
    return parts


def _program_bytes(function: Lowered, number: int) -> dict[Any, int]:
    """An upper bound on a section's bytes in the program. Constants are shared, so each has a key of its own."""
    modules = (str(node.meta.get("module", "")) for node in function.plan.sections[number].nodes)
    name = max((len(module) + module.count(".") for module in modules), default=0) + _NAME_BYTES
    costs: dict[Any, int] = {number: len(function.plan.sections[number].states) * BYTES_PER_CACHE}
    for op in function.templates[number].block.operations:
        if op.type == "const":
            costs[op.attributes["val"].SerializeToString()] = op.ByteSize()
        elif op.blocks:
            costs[number] += 3 * op.ByteSize()
        else:
            # An op holds its own name twice, and on average the names of two other values.
            costs[number] += op.ByteSize() + 3 * name
    return costs


def _boundaries(function: Lowered) -> set[int]:
    """The sections at which a new package may start, because every value that passes there can be a model's output."""
    sections = function.plan.sections
    last_use = {node: number for number, section in enumerate(sections) for node in section.inputs}
    allowed = {number for number, weights in enumerate(function.weights) if weights} | {len(sections)}
    allowed |= {number for number in range(2, len(sections)) if sections[number].place != sections[number - 1].place}
    for number, (section, template) in enumerate(zip(sections, function.templates, strict=True)):
        for node, edge in zip(section.outputs, template.outputs, strict=True):
            if number and not edge.can_be_output:
                allowed -= set(range(number + 1, last_use.get(node, 0) + 1))
    return allowed


def _holdings(function: Lowered, number: int) -> set[Any]:
    """A section's weights, states and place. Weights go by path, since their shapes can differ between functions."""
    section = function.plan.sections[number]
    weights: set[Any] = {weight.path for weight in function.weights[number].values() if weight.path}
    return weights | {*map(state_name, section.states), (section.place,)}


def _follow(function: Lowered, leader: Lowered, parts: list[range]) -> list[range]:
    """Cuts a further function where `leader` was cut, so that each section lands with its weights and states."""
    held = [set().union(*(_holdings(leader, number) for number in part)) for part in parts]
    starts = [1]
    for number in range(1, len(function.templates)):
        if not _holdings(function, number) <= held[len(starts) - 1]:
            starts.append(number)
            if len(starts) > len(parts) or not _holdings(function, number) <= held[len(starts) - 1]:
                break
    if len(starts) != len(parts) or number + 1 != len(function.templates):
        raise ConversionError("The static functions cannot be cut at the same places.", "Try another --max-size.")
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], number + 1], strict=True)]
