"""The module that is exported as an image encoder: the model's vision tower and projector, on fixed shapes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from convert_cli.export.step import Step
from convert_cli.images.recipe import Recipe


class TowerStep(Step):
    def __init__(self, model: Any, recipe: Recipe) -> None:
        super().__init__(model, recipe.tiles_per_call, last_logits=False)
        self.recipe, self.tower = recipe, _TOWERS[model.config.model_type]

    def forward(self, pixels: Tensor, grid: Tensor | None = None) -> Tensor:
        """`pixels` is `[tiles, height, width, RGB]`. Of those tiles, the rows times the columns in `grid` are real."""
        recipe, model = self.recipe, self.model.model
        pixels = (pixels - torch.tensor(recipe.mean)) * (1 / torch.tensor(recipe.std))
        if grid is None:
            with _fused_attention(None):
                features = self.tower(model, pixels.permute(0, 3, 1, 2))
        else:
            patches = _Patches(pixels, grid.long(), self.model.config.vision_config.patch_size)
            with _fused_attention(patches.is_real):
                features = self.tower(model, patches)
        return features.reshape(1, -1, recipe.feature_width)

    def example(self, largest: bool = False) -> tuple[Any, ...]:
        pixels = torch.zeros(self.size, self.recipe.tile_size, self.recipe.tile_size, 3)
        return (pixels, torch.ones(2, dtype=torch.int32)) if self.recipe.takes_grid else (pixels,)


class _Patches:
    """The patches of an image's tiles: tile after tile, and row by row within each."""

    def __init__(self, tiles: Tensor, grid: Tensor, side: int) -> None:
        across = tiles.shape[1] // side
        # Each patch is `[pixels, RGB]`.
        self.values = tiles.reshape(-1, side, across, side * 3).transpose(1, 2).reshape(-1, side * side, 3)
        number = torch.arange(len(self.values))
        tile, within = number // across**2, number % across**2
        rows, columns = grid[:1], grid[1:]
        self.is_real = tile < rows * columns
        # The row and the column of each patch, and how many of each the image has. Padding lies in the first tile.
        tile = torch.where(self.is_real, tile, 0)
        row = tile // columns
        self.places = torch.stack(
            [row * across + within // across, (tile - row * columns) * across + within % across], 1
        )
        self.extent = grid * across


@contextmanager
def _fused_attention(is_real: Tensor | None) -> Iterator[None]:
    """Each patch sees all the real ones. A mask of one row says so, where the tower's own has a row for each patch."""
    padding = None if is_real is None else torch.where(is_real, torch.zeros(()), torch.finfo().min).view(1, 1, 1, -1)

    def attend(_: Any, queries: Tensor, keys: Tensor, values: Tensor, *mask: Any, scaling: float, **rest: Any) -> Any:
        if (group := queries.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        bias = torch.zeros(1, 1, 1, keys.shape[2]) if padding is None else padding
        return functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scaling).transpose(1, 2), None

    ALL_ATTENTION_FUNCTIONS["eager"] = attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"]


def _gemma3(model: Any, pixels: Tensor) -> Tensor:
    return model.get_image_features(pixels, return_dict=True).pooler_output


def _idefics3(model: Any, pixels: Tensor) -> Tensor:
    return model.connector(model.vision_model(pixel_values=pixels).last_hidden_state)


def _gemma4(model: Any, patches: _Patches) -> Tensor:
    places = torch.where(patches.is_real[:, None], patches.places.flip(1), -1)
    # The tower drops the tokens of the padding by the pooler's second result, and a fixed shape must keep them.
    with model.vision_tower.pooler.register_forward_hook(lambda _, args, pooled: (pooled[0], slice(None))):
        pooled = model.vision_tower(patches.values.flatten(1)[None], places[None]).last_hidden_state
    return model.embed_vision(inputs_embeds=pooled)


def _qwen(model: Any, patches: _Patches) -> Tensor:
    """The tower accepts ready-made what it would otherwise work out from the image's size in Python."""
    tower, count = model.visual, len(patches.values)
    frames = patches.values.transpose(1, 2)[:, :, None].expand(-1, -1, tower.config.temporal_patch_size, -1)
    indices, weights = _bilinear(patches, tower.num_grid_per_side)
    given = {"interp_indices": indices, "interp_weights": weights, "cu_seqlens": np.array([0, count])}
    result = tower(frames.reshape(count, -1), None, position_ids=patches.places, return_dict=True, **given)
    return torch.cat([result.pooler_output, *result.deepstack_features], -1)


def _bilinear(patches: _Patches, side: int) -> tuple[Tensor, Tensor]:
    """For each patch, the four nearest entries and their weights, in a square table stretched over the image."""
    scaled, span = patches.places * (side - 1), (patches.extent - 1).clamp(min=1)
    before = scaled // span
    share = (scaled - before * span).float() / span.float()
    taps = torch.stack([before, (before + 1).clamp(max=side - 1)], -1)
    shares = torch.stack([1 - share, share], -1)
    indices = taps[:, 0, :, None] * side + taps[:, 1, None, :]
    return indices.flatten(1), (shares[:, 0, :, None] * shares[:, 1, None, :]).flatten(1)


# By model type. Each takes the model without its head, and channels-first pixels or else patches.
_TOWERS: dict[str, Callable[[Any, Any], Tensor]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _qwen),
}
