"""Turns a conversation that shows images into tokens, by the recipe in a folder's manifest."""

from pathlib import Path
from typing import Any

from convert_cli.chat.messages import History
from convert_cli.errors import InputError
from convert_cli.images import tokens
from convert_cli.images.tiling import Tiling
from convert_cli.runtime.images import ImageRunner
from convert_cli.settings import GateOptions
from convert_cli.source import image_prompts

_LABEL = "The prompt"


class ImagePrompts:
    def __init__(self, folder: Path, options: GateOptions, tokenizer: Any) -> None:
        self.encoder, self._tokenizer = ImageRunner(folder, options), tokenizer

    def encode(self, history: History, most_tokens: int | None, embedding_rows: int | None) -> list[int]:
        """No image is encoded until its tokens are fed, so a prompt that is too long is refused at once."""
        recipe, images, tokenizer = self.encoder.recipe, history.images, self._tokenizer
        text = image_prompts.marked(tokenizer, history.messages, history.template_keys, recipe.marker, _LABEL)
        limits = {"most_tokens": most_tokens, "embedding_rows": embedding_rows}
        image_prompts.check(tokenizer, text, recipe.marker, len(images), _LABEL, **limits)
        text = tokens.expanded(text, recipe.marker, [Tiling(image, recipe).text for image in images], _LABEL)
        ids = tokenizer.encode(text, add_special_tokens=image_prompts.adds_special_tokens(tokenizer, text))
        if most_tokens and len(ids) > most_tokens:
            raise InputError(
                f"{_LABEL} has {len(ids)} tokens with its images, and the package holds {most_tokens}.",
                "Show fewer images, or convert with a larger --context or fewer --image-tokens.",
            )
        return tokens.with_images(ids, recipe.placeholder_id, list(map(self.encoder.encoded, images)), _LABEL)
