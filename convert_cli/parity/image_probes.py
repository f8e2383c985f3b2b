"""The probes that show images: built-in ones, and the user's. Their tokens come from the model's own processor."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convert_cli.errors import InputError
from convert_cli.images import drawing, parts, tokens
from convert_cli.images.files import ImageFile
from convert_cli.images.tiling import Tiling
from convert_cli.parity.probe_tokens import vocabulary_size
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.suite import MOST_PROMPT_TOKENS
from convert_cli.source import image_prompts
from convert_cli.source.model import Source
from convert_cli.source.processor import Processor
from convert_cli.tasks.images import WithImages
from convert_cli.tasks.probes import Probe

_QUESTION, _COMPARISON = "What word is on the sign? Answer briefly.", "How do these two images differ?"
# This probe's image begins a call of its own, after tokens that are already in the cache.
_LATER = "image in a later turn"


@dataclass(frozen=True)
class Prepared:
    """What the processor makes of an image."""

    # What takes the place of its marker, and how many placeholders are in that.
    text: str
    tokens: int
    # A digest of its tiles, if the processor gives them as squares.
    tiles: str | None


@dataclass
class ImageProbes:
    processor: Processor
    probes: list[Probe] = field(default_factory=list)
    # Both go by a probe's name: its images in order, and the processor's other results, without any pixels.
    shown: dict[str, tuple[ImageFile, ...]] = field(default_factory=dict)
    inputs: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    prepared: dict[ImageFile, Prepared] = field(default_factory=dict)
    # What the original model's tower gives for each image, once it has run.
    encoded: dict[ImageFile, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def digest(tiles: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(tiles, np.uint8).data).hexdigest()[:16]


def build(source: Source, task: WithImages, prompts: Sequence[Prompt]) -> ImageProbes:
    found = ImageProbes(Processor.of(source).limited(task.settings.image_tokens))
    for name, prompt in (*_built_in(task, bool(source.tokenizer.chat_template)), *_of_user(prompts)):
        label = f"The prompt on line {prompt.line}" if prompt.line else "A built-in prompt"
        ids, inputs = _tokens(source, found, prompt, label, task.size)
        if len(ids) <= task.size:
            images = found.shown[name] = tuple(prompt.images)
            found.probes.append(_probe(task, name, prompt, ids, [found.prepared[image].tokens for image in images]))
            found.inputs[name] = inputs
        elif prompt.line or not found.probes:
            raise InputError(
                f"{label} has {len(ids)} tokens with its images, and the package holds {task.size}.",
                "Convert with a larger --context, or fewer --image-tokens.",
            )
        else:
            found.notes.append(f"The probe '{name}' is left out, because its {len(ids)} tokens pass the context.")
        if sum(len(probe.ids) for probe in found.probes if probe.line) > MOST_PROMPT_TOKENS:
            raise InputError(f"The prompts pass the limit of {MOST_PROMPT_TOKENS:,} tokens.", "Split the file.")
    # Each tile is slow to encode, so a grid of many is only cut, and compared before any model runs.
    for seed, size in enumerate([(803, 602), (333, 777)], 3):
        image = drawing.sign("Grid", size, seed)
        found.prepared[image] = _prepared(found.processor, image)
    return found


def _built_in(task: WithImages, can_chat: bool) -> Iterator[tuple[str, Prompt]]:
    """Where images are split, a wide one has the fewest tiles, and is shown twice to save encoding another."""
    is_split = task.recipe.resize == "split"
    first = drawing.sign("HARBOUR", (800, 200) if is_split else (640, 400), 1)
    second = first if Tiling(first, task.recipe).has_overview else drawing.sign("Lemon", (300, 420), 2)

    def asking(text: str, *images: ImageFile) -> dict[str, Any]:
        return {"role": "user", "content": parts.asking(text, images)}

    yield "image", Prompt(0, [asking(_QUESTION, first)])
    yield "two images", Prompt(0, [asking(_COMPARISON, second, first)])
    if can_chat:
        earlier = [asking("Hello"), {"role": "assistant", "content": "Hi."}]
        yield _LATER, Prompt(0, [*earlier, asking(_QUESTION, second)])


def _of_user(prompts: Sequence[Prompt]) -> Iterator[tuple[str, Prompt]]:
    """A chat that ends with its answer gets its reply from the turn before that."""
    for prompt in prompts:
        yield f"line {prompt.line}", prompt
        question = dataclasses.replace(prompt, content=prompt.content[:-1])
        if prompt.is_answered and question.images and not question.is_answered:
            yield f"line {prompt.line}, unanswered", question


def _tokens(
    source: Source, found: ImageProbes, prompt: Prompt, label: str, size: int
) -> tuple[list[int], dict[str, Any]]:
    assert not isinstance(prompt.content, str)
    stock, recipe = found.processor.stock, found.processor.recipe
    text = image_prompts.marked(source.tokenizer, prompt.content, prompt.template_keys, recipe.marker, label)
    limits = {"most_tokens": size, "embedding_rows": vocabulary_size(source)}
    image_prompts.check(source.tokenizer, text, recipe.marker, len(prompt.images), label, **limits)
    for image in (image for image in prompt.images if image not in found.prepared):
        found.prepared[image] = _prepared(found.processor, image)
    special = image_prompts.adds_special_tokens(stock.tokenizer, text)
    result = found.processor.run(text, prompt.images, add_special_tokens=special, return_tensors="pt")
    ids = result.pop("input_ids")[0].tolist()
    return ids, {name: value for name, value in result.items() if not name.startswith(("pixel_", "attention_"))}


def _prepared(processor: Processor, image: ImageFile) -> Prepared:
    recipe, raw = processor.recipe, {"do_rescale": False, "do_normalize": False}
    result = processor.run(recipe.marker, [image], return_text_replacement_offsets=True, **raw)
    text, side = result["text_replacement_offsets"][0][0]["replacement"], recipe.tile_size
    tiles = None if recipe.takes_grid else np.reshape(result["pixel_values"], (-1, 3, side, side)).transpose(0, 2, 3, 1)
    return Prepared(text, text.count(recipe.placeholder), None if tiles is None else digest(tiles))


def _probe(task: WithImages, name: str, prompt: Prompt, ids: list[int], counts: Sequence[int]) -> Probe:
    """It is compared at its text alone. A model is never trained to predict an image's tokens, or from them."""
    stand_ins = [tokens.EncodedImage(count, (1, count), lambda: np.zeros(0)) for count in counts]
    marked = tokens.with_images(ids, task.recipe.placeholder_id, stand_ins, f"The prompt on line {prompt.line}")
    is_image = [isinstance(token, tokens.Placeholder) for token in marked]
    probe = task.probe(name, marked)
    stops = {*probe.stops, *[is_image.index(True)] * (name == _LATER)}
    positions = (*(at for at in range(len(ids) - 1) if not any(is_image[at : at + 2])), len(ids) - 1)
    probe = task.suited(dataclasses.replace(probe, positions=positions, stops=tuple(sorted(stops))))
    shown = None if prompt.is_answered or name == _LATER else prompt.text
    return dataclasses.replace(probe, ids=tuple(ids), line=prompt.line or None, prompt=shown)
