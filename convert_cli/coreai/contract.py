"""What the Swift package of apple/coreai-models asks of a bundle. Each rule names the file that asks it."""

import hashlib
from collections.abc import Iterator

from convert_cli.coreai.bundle import HASH, VERSION, AIBundle
from convert_cli.coreai.program import FUNCTION
from convert_cli.coreai.summary import Argument, Summary
from convert_cli.package import filenames


def faults(bundle: AIBundle, summary: Summary) -> list[str]:
    """What would stop it from loading or running."""
    return [*_of_metadata(bundle), *_of_function(bundle, summary), *_of_states(summary)]


def faults_of_files(bundle: AIBundle) -> Iterator[str]:
    """With these it can still be run, so the gate can say more about what is wrong."""
    # Without this file LanguageBundle.swift would go to the Hub for a tokenizer.
    if not (filenames.tokenizer_of(bundle.path) / "tokenizer.json").is_file():
        yield "The bundle has no tokenizer/tokenizer.json."
    yield from damage(bundle)


def damage(bundle: AIBundle) -> Iterator[str]:
    with bundle.file.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if not (bundle.asset / HASH).is_file() or (bundle.asset / HASH).read_bytes() != digest:
        yield f"{bundle.file.path.name} does not have the digest in {HASH}."


def _of_metadata(bundle: AIBundle) -> Iterator[str]:
    described, listing = bundle.described, filenames.BUNDLE_METADATA
    # ModelBundle.swift, LanguageBundle.swift and LanguageConfig.swift.
    if (described.get("metadata_version"), described.get("kind")) != (VERSION, "llm"):
        yield f'{listing} must have "metadata_version" {VERSION} and "kind" llm.'
    language = _language(bundle)
    fields = {"name": str, "tokenizer": str, "vocab_size": int, "max_context_length": int}
    for name, kind in fields.items():
        if not isinstance((described if name == "name" else language).get(name), kind):
            yield f'{listing} lacks "{name}".'
    if not all(isinstance(text, str) for text in described["user_data"].values()):
        yield f'"user_data" in {listing} must hold text alone.'
    most = language.get("max_context_length")
    if isinstance(most, int) and most > bundle.metadata.settings.tokens:
        yield f"{listing} allows {most} tokens, and the program was made for {bundle.metadata.settings.tokens}."


def _language(bundle: AIBundle) -> dict:
    return language if isinstance(language := bundle.described.get("language"), dict) else {}


def _of_function(bundle: AIBundle, summary: Summary) -> Iterator[str]:
    # ModelStructure.swift chooses an engine by the functions' names.
    if summary.functions != (FUNCTION,):
        yield f"The program must have the one function {FUNCTION}."
    # CoreAISequentialEngine.swift and CoreAIPipelinedEngine.swift take inputs and outputs by their order.
    if list(summary.inputs.items()) != [(name, Argument("int32", (1, None))) for name in ("input_ids", "position_ids")]:
        yield "The inputs must be input_ids and then position_ids, both int32 [1, any]."
    logits = Argument("fp16", (1, None, _language(bundle).get("vocab_size")))
    if next(iter(summary.outputs.values()), None) != logits:
        yield f"The first output must be the logits, {logits}."
    if summary.wrong_sizes:
        yield f"The data of {summary.wrong_sizes[0]} does not have the size of its type."


def _of_states(summary: Summary) -> Iterator[str]:
    states = summary.states
    growing = [state for state in states.values() if None in state.shape]
    # KVCache+CoreAI.swift copies both caches by the keys' shape, along the fourth of five axes.
    if not 2 <= len(states) <= 4 or len(growing) != 2 or len(set(growing)) != 1:
        yield "There must be two to four states, of which two are caches of one shape that grow."
    elif [size is None for size in growing[0].shape] != [False, False, False, True, False]:
        yield "A cache must have five axes, of which the fourth grows."
    # StateHandlerFactory.swift takes a fixed state with such a name for one that may go back.
    for name in (name for name, state in states.items() if None not in state.shape):
        if "cache" in name.lower() or "kv" in name.lower():
            yield f"The recurrent state {name} has the name of a cache."
    # StateHandler+NDArray.swift clears and copies no other types.
    if any(state.dtype not in ("fp16", "fp32") for state in states.values()):
        yield "The states must be fp16 or fp32."
