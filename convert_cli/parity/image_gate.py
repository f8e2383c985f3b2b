"""The gate of a model that sees images. PyTorch gets them from its processor, and the packages by the manifest.

It is the gate of text with further probes, and with two checks that place a fault: on the tiles and on the features.
"""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convert_cli.images import tokens
from convert_cli.images.files import ImageFile
from convert_cli.images.recipe import Recipe
from convert_cli.images.tiling import Tiling
from convert_cli.package.bundle import Bundle
from convert_cli.package.saved import Saved
from convert_cli.parity import image_probes, image_reference, image_saved, limits, quantised_reference, saved
from convert_cli.parity.gate import BudgetFor, Gate, History
from convert_cli.parity.image_probes import ImageProbes
from convert_cli.parity.image_saved import ImageResults
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Failure, Report, with_failures
from convert_cli.parity.reference import Reference
from convert_cli.parity.saved_schema import Inputs
from convert_cli.parity.text_gate import TextGate
from convert_cli.progress import Progress
from convert_cli.runtime.images import ImageRunner
from convert_cli.settings import GateOptions
from convert_cli.source.model import Source
from convert_cli.tasks.images import WithImages
from convert_cli.tasks.probes import Probe

_PREPARATION, _ENCODER = "preparing images", "image encoder"
_ADVICE = {
    _PREPARATION: "The manifest's recipe for images is not what the model's processor does. If either was edited, "
    "convert again.",
    _ENCODER: "The fault is before the decoder: in the image encoder, or in the tiles that it is given.",
}
# These fields of a recipe describe the packages themselves, or bear only on sizes that the probes' images may lack.
_BUILT_IN = (
    *("mean", "std", "marker", "placeholder_id", "feature_width", "bidirectional", "grid_positions"),
    *("min_pixels", "max_pixels"),
)

Probes = tuple[tuple[Probe, ...], ImageProbes]


@dataclass(frozen=True)
class ImageReference:
    logits: Reference
    images: ImageResults
    # None for saved results.
    probes: ImageProbes | None = None


@dataclass(frozen=True)
class ImageGate(Gate[Probes, ImageReference]):
    task: WithImages
    options: GateOptions
    progress: Progress

    @cached_property
    def _text(self) -> TextGate:
        return TextGate(self.task, self.options, self.progress)

    def probes(self, source: Source, prompts: Sequence[Prompt]) -> Probes:
        plain = self._text.probes(source, [prompt for prompt in prompts if not prompt.images])
        return plain, image_probes.build(source, self.task, [prompt for prompt in prompts if prompt.images])

    def quick_probes(self, source: Source, probes: Probes, bundle: Saved) -> Probes | None:
        quick = self._text.quick_probes(source, probes[0], bundle)
        return (quick, probes[1]) if quick else None

    def reference(self, source: Source, probes: Probes) -> ImageReference:
        (plain, found), model = probes, source.load()
        encoded = found.encoded = found.encoded or image_reference.encoded(model, found, self.progress)
        ordered = sorted((*plain, *found.probes), key=lambda probe: probe.line or 0)
        logits = self._text.reference(source, image_reference.showing(ordered, found, model, encoded))
        sketches = {image: image_reference.sketch(result) for image, result in encoded.items()}
        return ImageReference(
            logits, ImageResults(found.shown, found.prepared, sketches, {}, tuple(found.notes)), found
        )

    def with_weights_of(
        self, bundle: Saved, results: ImageReference, source: Source, scratch: Path | None
    ) -> ImageReference:
        if not bundle.metadata.settings.weights:
            return results
        assert results.probes
        (encoder,), model = Bundle.open(bundle.path).companions.values(), source.load()
        with tempfile.TemporaryDirectory(prefix="coreml-convert-", dir=scratch) as folder:
            quantised_reference.substitute(model, encoder, Path(folder), self.progress)
            encoded = image_reference.encoded(model, results.probes, self.progress)
        probes = image_reference.showing(results.logits.probes, results.probes, model, encoded)
        rounded = self._text.with_weights_of(
            bundle, dataclasses.replace(results.logits, probes=probes), source, scratch
        )
        sketches = {image: image_reference.sketch(result) for image, result in encoded.items()}
        return ImageReference(
            dataclasses.replace(results.logits, quantised=rounded.quantised),
            dataclasses.replace(results.images, quantised=sketches),
        )

    def check(
        self, bundle: Saved, results: ImageReference, history: History, budget_for: BudgetFor | None = None
    ) -> Report:
        encoder, images, logits = ImageRunner(bundle.path, self.options, self.progress), results.images, results.logits
        errors = _errors(encoder, images.quantised or images.sketches)
        most = max(limits.of_rounding(self.task.settings).max_drift or 0, self.options.max_drift or 0)
        failures = [Failure(_PREPARATION, reason) for reason in misprepared(encoder.recipe, self.task.recipe, images)]
        failures += [
            Failure(_ENCODER, f"the features of {image.label} differ by {error:.2%}, over the limit of {most:.2%}")
            for image, error in errors.items()
            if not error <= most
        ]
        worst = max(_errors(encoder, images.sketches).values(), default=np.nan)
        note = f"{self.task.settings.variant}: an image's features differ from PyTorch's by up to {worst:.2%}"
        if images.quantised:
            note += f", and by {max(errors.values(), default=np.nan):.2%} with the same compressed weights"

        probes = tuple(self._with_features(probe, encoder, images, errors) for probe in logits.probes)
        # The encoder's weights make room for the decoder's.
        encoder.unload()
        report = self._text.check(bundle, dataclasses.replace(logits, probes=probes), history, budget_for)
        report = with_failures(report, failures, list(dict.fromkeys(_ADVICE[failure.probe] for failure in failures)))
        return dataclasses.replace(report, notes=(*report.notes, f"{note}.", *images.notes))

    def _with_features(
        self, probe: Probe, encoder: ImageRunner, images: ImageResults, errors: dict[ImageFile, float]
    ) -> Probe:
        """An image with too many or too few rows has failed already, and is made to fit so that the rest is checked."""
        if probe.name not in images.shown:
            return probe

        def fitted(image: ImageFile) -> tokens.EncodedImage:
            own, count = encoder.encoded(image), images.prepared[image].tokens
            rows = own.features if own.count == count else np.resize(own.features, (count, own.features.shape[1]))
            return tokens.EncodedImage(count, own.grid, lambda: rows)

        shown = list(map(fitted, images.shown[probe.name]))
        ids = tokens.with_images(probe.ids, self.task.recipe.placeholder_id, shown, f"The probe '{probe.name}'")
        error = max(errors.get(image, 0.0) for image in images.shown[probe.name])
        return dataclasses.replace(probe, ids=tuple(ids), input_error=error)

    def serialise(self, results: ImageReference, inputs: Inputs) -> bytes:
        return saved.serialise(results.logits, self.task.settings, inputs, image_saved.tensors(results.images))

    def load(self, path: Path) -> tuple[ImageReference, str, Inputs]:
        logits, fingerprint, inputs = self._text.load(path)
        return ImageReference(logits, image_saved.load(path)), fingerprint, inputs

    def saved_for(self, bundle: Saved, results: ImageReference, tokenizer: Any) -> ImageReference | None:
        logits = self._text.saved_for(bundle, results.logits, tokenizer)
        images = (
            results.images if bundle.metadata.settings.weights else dataclasses.replace(results.images, quantised={})
        )
        return ImageReference(logits, images) if logits else None


def misprepared(recipe: Recipe, built_for: Recipe, images: ImageResults) -> Iterator[str]:
    """How a manifest's recipe departs from the one that its packages were built for, and from the processor."""
    for name in _BUILT_IN:
        if (given := getattr(recipe, name)) != (own := getattr(built_for, name)):
            yield f"the manifest gives {name} as {given}, and the packages were built for {own}"
    for image, expected in images.prepared.items():
        tiling, lead_in = Tiling(image, recipe), f"for {image.label}, the manifest gives"
        if tiling.tokens != expected.tokens:
            yield f"{lead_in} {tiling.tokens} tokens and the processor {expected.tokens}"
        elif tiling.text != expected.text:
            yield f"{lead_in} another text around its tokens than the processor"
        elif expected.tiles and image_probes.digest(tiling.tiles()) != expected.tiles:
            yield f"{lead_in} other tiles than the processor, or in another order"


def _errors(encoder: ImageRunner, sketches: Mapping[ImageFile, torch.Tensor]) -> dict[ImageFile, float]:
    """The relative error of each image's features, if they have the right number of rows."""
    errors = {}
    for image, expected in sketches.items():
        if len(features := torch.from_numpy(encoder.encoded(image).features)) == len(expected):
            errors[image] = float((image_reference.of_rows(features) - expected).norm() / expected.norm())
    return errors
