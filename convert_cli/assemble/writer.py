"""Writes a package, or a folder of them. The same program and weights give the same bytes."""

import dataclasses
import itertools
import json
import sys
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from coremltools.proto import Model_pb2

from convert_cli import disk
from convert_cli.assemble import description, joined_caches, weight_file
from convert_cli.assemble.origins import origin_of
from convert_cli.assemble.partition import partition
from convert_cli.assemble.stitch import Lowered, Stitched, Stitcher
from convert_cli.assemble.weight_file import EncodedWeight
from convert_cli.export.held_caches import find as find_held_caches
from convert_cli.export.pipeline import Plan
from convert_cli.export.recurrent import STORE
from convert_cli.package import filenames, held_caches, manifest, placement
from convert_cli.package.held_caches import HeldCache
from convert_cli.package.metadata import Metadata
from convert_cli.progress import Progress


def write(
    path: Path,
    functions: Mapping[str, Lowered],
    encoded: Mapping[str, EncodedWeight],
    metadata: Metadata,
    form: str,
    progress: Progress,
) -> None:
    """The first function is the default one. `encoded` is keyed by the weights' paths, and `form` names the task."""
    settings, size, numbers = metadata.settings, partial(weight_file.stored_bytes, encoded=encoded), itertools.count()
    stitchers = {name: Stitcher(function, numbers) for name, function in functions.items()}
    most = settings.max_size or (sys.maxsize if settings.is_folder else None)
    cuts = partition(list(functions.values()), most, size, len(metadata.weight_errors))
    packages = [
        {name: stitcher.stitch(part) for (name, stitcher), part in zip(stitchers.items(), parts, strict=True)}
        for parts in cuts
    ]
    plan = next(iter(functions.values())).plan
    if plan.interface.cache:
        joined_caches.pool([list(package.values()) for package in packages], plan.interface.cache, numbers)
    by_function = zip(*(stitcher.layers for stitcher in stitchers.values()), strict=True)
    layers = {layer[0][0]: tuple(value for _, value in layer if value) for layer in by_function}
    origins = {
        weight.path: origin_of(op.outputs[0].name, weight.tensor)
        for op, weight in weight_file.weight_ops(next(iter(package.values())) for package in packages)
        if weight.path in metadata.weight_errors
    }
    metadata = dataclasses.replace(metadata, layers=layers, weight_origins=origins, stream_scale=plan.stream_scale)

    distinct = ({weight.key: size(weight) for _, weight in weight_file.weight_ops(one.values())} for one in packages)
    total, done = sum(sum(sizes.values()) for sizes in distinct), 0
    disk.check_room(path.parent, total)

    def advance(written: int) -> None:
        nonlocal done
        done += written
        progress("Writing weights", done, total)

    paths = [filenames.part(path, number) for number in range(len(packages))] if settings.is_folder else [path]
    caches = _held_caches(functions[plan.interface.default_function])
    facts = held_caches.entries(caches) | {manifest.CAN_REWIND: json.dumps(_can_rewind(plan, caches, settings.tokens))}
    for place, package in zip(paths, packages, strict=True):
        weight_file.write(place, package.values(), encoded, settings.ios, advance)
        write_program(place, _specification(package, functions, metadata, facts))
    if settings.is_folder:
        units = [_compute_units(plan, parts[0]) for parts in cuts]
        manifest.write(path, dict(zip(paths, units, strict=True)), metadata, form)


def _compute_units(plan: Plan, part: range) -> str:
    if not plan.interface.for_neural_engine:
        return placement.GPU
    is_body = any(plan.sections[number].place == "body" for number in part)
    return placement.NEURAL_ENGINE if is_body else placement.CPU


def _held_caches(function: Lowered) -> tuple[HeldCache, ...]:
    found = find_held_caches(function.plan.output.graph).items()
    return tuple(HeldCache(str(one.target), function.outputs[new], one.meta["val"].shape[2]) for one, (new, _) in found)


def _specification(
    package: dict[str, Stitched], functions: Mapping[str, Lowered], metadata: Metadata, facts: Mapping[str, str]
) -> Any:
    spec = Model_pb2.Model(specificationVersion=metadata.settings.specification)
    spec.mlProgram.version = 1
    for name, stitched in package.items():
        spec.mlProgram.functions[name].CopyFrom(stitched.function)
        described = spec.description.functions.add(name=name) if len(package) > 1 else spec.description
        description.describe_function(described, stitched, functions[name].plan)
    if len(package) > 1:
        spec.description.defaultFunctionName = next(iter(package))
    description.describe_model(spec, metadata)
    spec.description.metadata.userDefined.update(facts)
    return spec


def _can_rewind(plan: Plan, caches: tuple[HeldCache, ...], context: int) -> bool:
    """A recurrent state has mixed all earlier tokens together, and a ring has overwritten some of them."""
    is_recurrent = any(node.target is STORE for section in plan.sections for node in section.nodes)
    return not is_recurrent and all(cache.slots >= context for cache in caches)


def write_program(path: Path, spec: Any) -> None:
    """Writes all but the weights. coremltools' `ModelPackage` would copy those, and give random identifiers."""
    (path / filenames.MODEL).write_bytes(spec.SerializeToString(deterministic=True))
    items = {filenames.MODEL.name: "CoreML Model Specification", filenames.WEIGHTS.parent.name: "CoreML Model Weights"}
    entries = {
        str(uuid.uuid5(uuid.NAMESPACE_URL, name)).upper(): {
            "author": filenames.AUTHOR,
            "description": about,
            "name": name,
            "path": f"{filenames.AUTHOR}/{name}",
        }
        for name, about in items.items()
    }
    listing = {"fileFormatVersion": "1.0.0", "itemInfoEntries": entries, "rootModelIdentifier": next(iter(entries))}
    (path / filenames.MANIFEST).write_text(json.dumps(listing, indent=4) + "\n")
