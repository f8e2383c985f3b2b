"""Loads a model's own processor, and reads from it the recipe that an app follows to prepare an image."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image

from convert_cli.errors import InputError
from convert_cli.images.files import ImageFile
from convert_cli.images.recipe import Recipe
from convert_cli.source import deferred, image_prompts
from convert_cli.source import tokenizer as tokenizers
from convert_cli.source.model import Source

_FILES = ("preprocessor_config.json", "processor_config.json")
_TEXT_ALONE = "Leave out --images to convert its text decoder alone."
# The numbers of tokens per image that Gemma 4 was trained on.
_GEMMA4_TOKENS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True)
class Family:
    # transformers' classes. The image processors of its Pillow back end need no torchvision.
    processor: str
    image_processor: str
    # From the processor, its image processor and the model's config: the fields of the recipe that differ by family.
    fields: Callable[[Any, Any, Any], dict[str, Any]]
    # From the recipe and a number of tokens: the image processor's settings that keep an image within that number.
    limit: Callable[[Recipe, int], dict[str, Any]] = lambda recipe, tokens: {}
    # The settings that no recipe can express, each with the value that it must not have.
    refused: tuple[tuple[str, bool], ...] = ()


def _gemma3(processor: Any, images: Any, config: Any) -> dict[str, Any]:
    tokenizer = processor.tokenizer
    return {
        "resize": "stretch",
        "tile_size": config.vision_config.image_size,
        "tokens_per_tile": config.mm_tokens_per_image,
        "placeholder": tokenizer.image_token,
        "image_text": f"\n\n{tokenizer.boi_token}{{tokens}}{tokenizer.eoi_token}\n\n",
        "bidirectional": True,
    }


def _gemma4(processor: Any, images: Any, config: Any) -> dict[str, Any]:
    side = images.patch_size * images.pooling_kernel_size
    return {
        "resize": "fill",
        "tile_size": side,
        "max_pixels": images.max_soft_tokens * side**2,
        "image_text": f"{processor.boi_token}{{tokens}}{processor.eoi_token}",
        "bidirectional": config.text_config.use_bidirectional_attention == "vision",
    }


def _gemma4_limit(recipe: Recipe, tokens: int) -> dict[str, Any]:
    return {"max_soft_tokens": max(count for count in _GEMMA4_TOKENS if count <= max(tokens, _GEMMA4_TOKENS[0]))}


def _idefics3(processor: Any, images: Any, config: Any) -> dict[str, Any]:
    around = processor.fake_image_token
    return {
        "resize": "split" if images.do_image_splitting else "stretch",
        "longest_edge": images.size["longest_edge"],
        "tile_size": images.max_image_size["longest_edge"],
        "tokens_per_tile": processor.image_seq_len,
        "tile_text": around + "<row_{row}_col_{column}>{tokens}",
        "row_end": "\n",
        "grid_end": "\n",
        "image_text": f"{around}{processor.global_image_tag}{{tokens}}{around}",
    }


def _idefics3_limit(recipe: Recipe, tokens: int) -> dict[str, Any]:
    side = math.isqrt(max(1, tokens // recipe.tokens_per_tile - 1))
    return {"size": {"longest_edge": min(side * recipe.tile_size, recipe.longest_edge or 0)}}


def _qwen(processor: Any, images: Any, config: Any) -> dict[str, Any]:
    layers = 1 + len(config.vision_config.deepstack_visual_indexes)
    return {
        "resize": "round",
        "tile_size": images.patch_size * images.merge_size,
        "min_pixels": images.size["shortest_edge"],
        "max_pixels": images.size["longest_edge"],
        "feature_width": config.text_config.hidden_size * layers,
        "grid_positions": True,
    }


def _qwen_limit(recipe: Recipe, tokens: int) -> dict[str, Any]:
    area = tokens * recipe.tile_size**2
    # A small image is enlarged and rounded up, which must stay within the limit too.
    return {"size": {"shortest_edge": min(recipe.min_pixels, area // 4), "longest_edge": area}}


_IDEFICS3 = Family("Idefics3Processor", "Idefics3ImageProcessorPil", _idefics3, _idefics3_limit)
_QWEN = Family("Qwen3VLProcessor", "Qwen2VLImageProcessorPil", _qwen, _qwen_limit)
# By model type. `export/towers.py` has the other half of each.
FAMILIES = {
    "gemma3": Family("Gemma3Processor", "Gemma3ImageProcessorPil", _gemma3, refused=(("do_pan_and_scan", True),)),
    "gemma4": Family("Gemma4Processor", "Gemma4ImageProcessorPil", _gemma4, _gemma4_limit),
    # SmolVLM's own processor adds only video to that of Idefics3, and needs a further library for it.
    **dict.fromkeys(("idefics3", "smolvlm"), _IDEFICS3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN),
}


@dataclass(frozen=True)
class Processor:
    # transformers' own, without its parts for video and sound.
    stock: Any
    recipe: Recipe
    _source: Source

    @staticmethod
    def of(source: Source) -> "Processor":
        kind = source.config.model_type
        if getattr(source.config, "vision_config", None) is None:
            raise InputError(f"{source.location} has no vision tower ({kind}).", "Leave out --images.")
        if kind not in FAMILIES:
            raise InputError(
                f"The images of {kind} models cannot be converted. Those of {', '.join(FAMILIES)} can.", _TEXT_ALONE
            )
        _check_tower(source)
        stock = _load(source, FAMILIES[kind])
        _check_template(stock, source)
        return Processor._read(stock, source)

    def limited(self, tokens: int | None) -> "Processor":
        """With images of at most so many tokens, or of the fewest that the model takes if that is more."""
        if tokens is None:
            return self
        images, changes = self.stock.image_processor, FAMILIES[self._source.config.model_type].limit
        self.stock.image_processor = type(images)(**images.to_dict() | changes(self.recipe, tokens))
        return Processor._read(self.stock, self._source)

    def run(self, text: str, images: Sequence[ImageFile], **options: Any) -> Any:
        """The processor's results for a text that has a marker for each image."""
        try:
            return self.stock(text=[text], images=[[image.decoded() for image in images]], **options)
        except ValueError as error:
            names = ", ".join(image.name for image in images)
            raise InputError(f"The model's processor rejects {names}: {error}") from error

    @staticmethod
    def _read(stock: Any, source: Source) -> "Processor":
        config, images = source.config, stock.image_processor
        family = FAMILIES[config.model_type]
        for name, value in (("do_resize", False), *family.refused):
            if bool(getattr(images, name)) == value:
                raise InputError(
                    f"The processor of {source.location} sets {name} to {value}, which a package cannot follow.",
                    "Change that in its processor's config, or leave out --images.",
                )
        scale = images.rescale_factor if images.do_rescale else 1
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        usual = Recipe(
            resize="stretch",
            resample=Image.Resampling(images.resample).name.lower(),  # type: ignore[arg-type]
            tile_size=0,
            tokens_per_tile=1,
            mean=_by_channel(mean, scale),
            std=_by_channel(std, scale),
            marker=stock.image_token,
            image_text="{tokens}",
            placeholder=stock.image_token,
            placeholder_id=config.image_token_id,
            feature_width=config.text_config.hidden_size,
        )
        recipe = dataclasses.replace(usual, **family.fields(stock, images, config))
        if source.tokenizer.encode(recipe.placeholder * 2, add_special_tokens=False) != [recipe.placeholder_id] * 2:
            raise InputError(
                f"The tokenizer of {source.location} does not turn {recipe.placeholder} into the model's image token "
                f"({recipe.placeholder_id}).",
                "Use the model's own tokenizer.",
            )
        return Processor(stock, recipe, source)


def _check_tower(source: Source) -> None:
    """A model is loaded with NaNs in place of a tower that its checkpoint lacks."""
    first = next(source.load().get_encoder("image").parameters())
    if deferred.rows(first, torch.tensor([0])).isnan().all():
        raise InputError(
            f"{source.base} has no weights of its vision tower in transformers' format.",
            "Convert the whole model that it was made from, or leave out --images.",
        )


def _check_template(stock: Any, source: Source) -> None:
    """An app has only the tokenizer's chat template, and the processor may have one of its own."""
    if not stock.chat_template or stock.chat_template == source.tokenizer.chat_template:
        return
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]
    own = stock.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    if own != image_prompts.marked(source.tokenizer, chat, {}, "", "a built-in chat"):
        raise InputError(
            f"The processor and the tokenizer of {source.location} have chat templates that differ.",
            "Save the one that the model was trained with as chat_template.jinja, and remove the others.",
        )


def _by_channel(values: Any, scale: float) -> tuple[float, ...]:
    return tuple(round(value / scale, 6) for value in (values if isinstance(values, list | tuple) else [values] * 3))


def _load(source: Source, family: Family) -> Any:
    places = (source.location, source.tokenizer_location, source.base)
    folder = next((place.folder for place in places if any((place.folder / name).is_file() for name in _FILES)), None)
    if folder is None:
        raise InputError(
            f"{source.location} has no {_FILES[0]} or {_FILES[1]}, which say how images are prepared.",
            "Save the model's processor there with `save_pretrained`.",
        )

    class ImagesAlone(getattr(transformers, family.processor)):  # type: ignore[misc]
        def check_argument_for_proper_class(self, *_: Any) -> None:
            """The part for video needs torchvision, so it is left out."""

    # A processor adds tokens to its tokenizer, so it gets one of its own.
    place = source.tokenizer_location
    tokenizer = tokenizers.load(place.folder, str(place), source.trust_remote_code)
    try:
        images = getattr(transformers, family.image_processor).from_pretrained(folder)
        parts = dict.fromkeys(ImagesAlone.get_attributes()) | {"tokenizer": tokenizer, "image_processor": images}
        return ImagesAlone.from_dict(ImagesAlone.get_processor_dict(folder)[0] | parts)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"The processor of {source.location} does not load. {type(error).__name__}: {reason}"
        ) from error
