"""`--images`: a stateful decoder that takes the features of images among its tokens, and their encoder."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from convert_cli.calls import Call, Feed
from convert_cli.errors import InputError
from convert_cli.images import tokens
from convert_cli.images.recipe import IMAGES, Recipe
from convert_cli.interface import Input, Interface
from convert_cli.progress import Progress
from convert_cli.settings import GateOptions, Settings
from convert_cli.tasks import image_encoder
from convert_cli.tasks.image_encoder import FEATURES, ImageEncoder
from convert_cli.tasks.probes import Caller, Probe
from convert_cli.tasks.stateful import Stateful
from convert_cli.tasks.task import TOKENS, integers

if TYPE_CHECKING:
    from convert_cli.export.step import Step
    from convert_cli.parity.image_gate import ImageGate
    from convert_cli.source.model import Source

IS_IMAGE, POSITIONS = "imageMask", "positionIds"
# A processor may allow an image more of the context than this share. It then gets half, up to so many tokens.
_LARGEST_SHARE, _REDUCED_TOKENS = 0.75, 512
_MEASURED_ROWS = 64


class WithImages(Stateful):
    """Its tokens may be `Placeholder`s, which bring their rows of features with them."""

    pipeline_tag = "image-text-to-text"

    @staticmethod
    def applies(settings: Settings) -> bool:
        return settings.images

    @property
    def recipe(self) -> Recipe:
        assert self.settings.image_recipe, "the task is not fitted to a model yet"
        return self.settings.image_recipe

    @property
    def form(self) -> str:
        return f"{super().form}, with images"

    @property
    def flags(self) -> str:
        limit = self.settings.image_tokens
        return f"{super().flags} --images" + f" --image-tokens {limit}" * bool(limit)

    @property
    def interface(self) -> Interface:
        text, new = super().interface, (1, self.size)
        more = {FEATURES: Input("fp16", (1, new, self.recipe.feature_width)), IS_IMAGE: Input("int32", (1, new))}
        more |= {POSITIONS: Input("int32", (3, 1, new))} if self.recipe.grid_positions else {}
        return dataclasses.replace(text, functions={"main": {**text.functions["main"], **more}})

    @property
    def companions(self) -> Mapping[str, Settings]:
        """Compression is calibrated on text, which never reaches the encoder. So it gets the format that needs none."""
        own = self.settings
        encoder = dataclasses.replace(
            own, purpose=ImageEncoder.purpose, images=False, last_logits=False, weights=own.weights and "int8"
        )
        return {"image-encoder.mlpackage" + "s" * encoder.is_folder: encoder}

    def fitted(self, source: "Source") -> Settings:
        from convert_cli.source.processor import Processor

        settings, processor = super().fitted(source), Processor.of(source)
        size, asked = settings.tokens, settings.image_tokens
        is_reduced = not asked and processor.recipe.max_tokens > size * _LARGEST_SHARE
        limit = min(size // 2, _REDUCED_TOKENS) if is_reduced else asked
        own, recipe = processor.recipe, processor.limited(limit).recipe
        if asked and recipe.max_tokens > asked:
            raise InputError(f"--image-tokens {asked} is too few: an image takes {recipe.max_tokens} in this model.")
        if recipe.max_tokens >= size:
            raise InputError(
                f"An image takes up to {recipe.max_tokens} tokens, and the package would hold {size}.",
                "Give a larger --context" + (", or fewer --image-tokens." if asked else "."),
            )
        return dataclasses.replace(settings, image_tokens=None if recipe == own else limit, image_recipe=recipe)

    def notes(self, requested: Settings) -> tuple[str, ...]:
        if requested.image_tokens or not self.settings.image_tokens:
            return ()
        return (
            f"Images are scaled to at most {self.recipe.max_tokens} tokens, because the model's own limit would fill "
            "the context. --image-tokens sets another.",
        )

    def usage(self, source: "Source") -> dict[str, Any]:
        (encoder,) = self.companions
        return {IMAGES: {"encoder": encoder, **dataclasses.asdict(self.recipe)}}

    def step(self, model: Any, function: str) -> "Step":
        from convert_cli.export.image_step import ImageStep

        return ImageStep(model, self.size, self.settings.last_logits, self.recipe)

    def gate(self, options: GateOptions, progress: Progress) -> "ImageGate":
        from convert_cli.parity.image_gate import ImageGate

        return ImageGate(self, options, progress)

    def sample_feed(self, companions: Sequence[np.ndarray]) -> Feed:
        """A first token, and then the longest rows of an image's features and an even spread of the others."""
        rows = image_encoder.features(image_encoder.sample(self.recipe), companions)
        count = min(len(rows), _MEASURED_ROWS)
        longest = np.linalg.norm(rows, axis=1).argsort(kind="stable")[-max(1, count // 4) :]
        chosen = rows[sorted({*longest, *np.linspace(0, len(rows) - 1, count - len(longest), dtype=int)})]
        image, token = tokens.EncodedImage(len(chosen), (1, len(chosen)), lambda: chosen), self.recipe.placeholder_id
        return self.first_feed([int(not token), *tokens.with_images([token] * len(chosen), token, [image], "")])

    def call(self, caller: Caller, ids: Sequence[int], earlier: int, rows: Sequence[int]) -> Call:
        features = np.zeros((1, len(ids), self.recipe.feature_width), np.float16)
        is_image = integers([[isinstance(token, tokens.Placeholder) for token in ids]])
        for at, token in enumerate(ids):
            if isinstance(token, tokens.Placeholder):
                features[0, at] = token.image.features[token.row]
        return Call({**super().call(caller, ids, earlier, rows).feed, FEATURES: features, IS_IMAGE: is_image}, rows)

    def calls(self, probe: Probe) -> list[Call]:
        skipped = [probe.place(at) - at for at in range(len(probe.ids))]
        return list(self._positioned(super().calls(probe), probe.ids, 0, skipped))

    def calls_after(self, ids: Sequence[int], cached: int, caller: Caller, at_once: bool = False) -> Iterator[Call]:
        lengths = (call.feed[TOKENS].shape[1] for call in super().calls_after([0] * len(ids), cached, caller, at_once))
        cuts = self._uncut(ids, itertools.accumulate(lengths, initial=cached))
        calls = (
            self.call(caller, ids[start:stop], start, self._rows([stop - start - 1]))
            for start, stop in itertools.pairwise(cuts)
        )
        return self._positioned(calls, ids, cuts[0])

    def suited(self, probe: Probe) -> Probe:
        stops = tuple(stop for stop in self._uncut(probe.ids, probe.stops) if stop)
        return super().suited(dataclasses.replace(probe, stops=stops))

    def _uncut(self, ids: Sequence[int], cuts: Iterable[int]) -> list[int]:
        """Moves each cut between calls out of any image whose tokens must see each other."""
        return sorted({tokens.run_start(ids, at) if self.recipe.bidirectional else at for at in cuts})

    def _positioned(
        self, calls: Iterable[Call], ids: Sequence[int], start: int, skipped: Sequence[int] = (0,)
    ) -> Iterator[Call]:
        if not self.recipe.grid_positions:
            yield from calls
            return
        positions = tokens.grid_positions(ids)[:, None] + integers(skipped)
        for call in calls:
            own = positions[..., start : (start := start + call.feed[TOKENS].shape[1])]
            yield dataclasses.replace(call, feed={**call.feed, POSITIONS: np.ascontiguousarray(own)})
