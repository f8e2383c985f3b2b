"""The module that is exported for a stateful decoder that takes an image's features in place of some of its tokens."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from convert_cli.export.stateful_step import StatefulStep
from convert_cli.images.recipe import Recipe


class ImageStep(StatefulStep):
    """The model's own code picks the image's tokens out by value, which gives shapes that no package can have.

    So the features come with a row for every token, and are selected where the model's text decoder begins.
    """

    def __init__(self, model: Any, context: int, last_logits: bool, recipe: Recipe) -> None:
        text = model.config.get_text_config()
        direction = getattr(text, "use_bidirectional_attention", None)
        super().__init__(model, context, last_logits)
        if direction:
            text.use_bidirectional_attention = direction
        self.recipe, self.token_axes = recipe, (1, 1, 2)[: 2 + recipe.grid_positions]

    def per_token_example(self, count: int) -> list[Tensor]:
        features, is_image = torch.zeros(1, count, self.recipe.feature_width), torch.zeros(1, count, dtype=torch.int32)
        return [features, is_image, torch.zeros(3, 1, count, dtype=torch.int32)][: len(self.token_axes)]

    @contextmanager
    def given(self, per_token: list[Tensor], begin: int, end: int) -> Iterator[dict[str, Any]]:
        features, image_mask, *positions = per_token
        inputs = {"position_ids": positions[0].long()} if positions else {}
        if self.recipe.bidirectional:
            accepted = inspect.signature(self.model.forward).parameters
            inputs[next(name for name in accepted if name.endswith("token_type_ids"))] = image_mask

        decoder, is_image = self.model.get_decoder(), image_mask[..., None] > 0
        first, *deeper = features.split(decoder.config.hidden_size, -1)

        def merge(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            kwargs["inputs_embeds"] = torch.where(is_image, first, kwargs["inputs_embeds"])
            return args, kwargs | ({"deepstack_visual_embeds": deeper} if deeper else {})

        # Qwen3-VL adds further features to the results of its first layers.
        def add(hidden: Tensor, _: Any, more: Tensor) -> Tensor:
            return hidden + torch.where(is_image, more, 0.0)

        with (
            decoder.register_forward_pre_hook(merge, with_kwargs=True),
            mock.patch.object(decoder, "_deepstack_process", add, create=True),
            mock.patch.object(
                inspect.getmodule(self.model),
                "get_block_sequence_ids_for_mask",
                lambda *_, **__: _blocks(image_mask, begin, end),
                create=True,
            ),
        ):
            yield inputs


def _blocks(image_mask: Tensor, begin: int, end: int) -> Tensor:
    """For each cache position, a number that one image's tokens share, or -1. The model's masks go by it.

    The model would count from the start of the call, and not of the cache. An image of an earlier call needs no number,
    since none of its tokens is a query now.
    """
    numbers = torch.where(image_mask > 0, (1 - image_mask).cumsum(1), -1)
    places = torch.arange(end) - begin
    return torch.where(places >= 0, numbers.index_select(1, places.clamp(min=0)), -1)
