"""Writes a bundle, but for its tokenizer. The same program and weights give the same bytes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from convert_cli import disk
from convert_cli.assemble.origins import origin_of
from convert_cli.compress.compressed_tensor import CompressedTensor
from convert_cli.coreai import bundle, internals, values
from convert_cli.coreai.bytecode import Bytecode, Content
from convert_cli.coreai.internals import ir
from convert_cli.coreai.lower.function import LoweredFunction
from convert_cli.coreai.lower.weights import WeightConstants
from convert_cli.coreai.program import FUNCTION, Program
from convert_cli.errors import ConversionError
from convert_cli.export import constants
from convert_cli.export.sections import model_path
from convert_cli.package import filenames
from convert_cli.package.metadata import Metadata
from convert_cli.progress import Progress


def write(
    path: Path, built: LoweredFunction, packed: Mapping[str, CompressedTensor], metadata: Metadata, progress: Progress
) -> None:
    asset, skeleton, credits = path / bundle.ASSET, path / "skeleton", metadata.credits
    internals.create_asset(
        asset, author=credits.author, license=credits.licence_name, model_description=credits.summary
    )
    with internals.context():
        module, weights = ir.Module.parse(built.text), WeightConstants()
        decoded = _put_in_weights(Program(module), built, packed, weights)
        program = Program(module)
        results, count = program.function.outputs_spec, len(built.layers) + len(built.choices)
        marked = [program.names[value] for _, value in results[len(results) - count :]]
        program.set_results(dict(results[: len(results) - count]))
        origins = {name: origin_of(program.names[value], tensor) for name, (value, tensor) in decoded.items()}
        vocabulary = program.function.outputs[-1].type.shape[-1]
        internals.save(module, skeleton)
        saved = Program(internals.load(skeleton))
        if [op.name for op in saved.ops] != [op.name for op in program.ops]:
            raise ConversionError("Apple's writer changed the program, so its weights cannot be put in.")
    _write_program(asset, skeleton, weights.contents, progress)
    skeleton.unlink()

    layers = {layer: (name,) for layer, name in zip(built.layers, marked, strict=False)}
    metadata = dataclasses.replace(metadata, layers=layers, weight_origins=origins, stream_scale=built.stream_scale)
    choices = dict(zip(marked[len(layers) :], built.choices, strict=True))
    described = {
        "metadata_version": bundle.VERSION,
        "kind": "llm",
        "name": metadata.model,
        "assets": {"main": bundle.ASSET},
        "language": {
            "tokenizer": metadata.model,
            "vocab_size": vocabulary,
            "max_context_length": metadata.settings.tokens,
            "embedded_tokenizer": True,
            "function_map": {"main": [FUNCTION]},
        },
        "user_data": metadata.entries() | {bundle.CHOICES: json.dumps(choices)},
    }
    (path / filenames.BUNDLE_METADATA).write_text(json.dumps(described, indent=2) + "\n")


def _put_in_weights(
    program: Program, built: LoweredFunction, packed: Mapping[str, CompressedTensor], weights: WeightConstants
) -> dict:
    """Replaces the function's last arguments. Returns each compressed weight's value and tensor, by its path."""
    function, decoded = program.function, {}
    first = len(function.arguments) - len(built.weights)
    with ir.InsertionPoint.at_block_begin(function.entry_block):
        for node, argument in zip(built.weights, list(function.arguments)[first:], strict=True):
            path, tensor = model_path(node.target), constants.value(node)
            if path in packed:
                decoded[path] = (value := weights.compressed(packed[path])), tensor
            else:
                value = weights.plain(path, tensor, argument)
            argument.replace_all_uses_with(values.cast(value, values.element(argument)))
    program.keep_arguments(range(first))
    return decoded


def _write_program(asset: Path, skeleton: Path, contents: Mapping[str, Content], progress: Progress) -> None:
    total, digest = sum(content.size for content in contents.values()), hashlib.sha256()
    disk.check_room(asset, total)
    with (asset / bundle.PROGRAM).open("wb") as file:
        for piece in Bytecode(skeleton).rewritten(contents):
            file.write(piece)
            digest.update(piece)
            progress("Writing weights", min(file.tell(), total), total)
    (asset / bundle.HASH).write_bytes(digest.digest())
