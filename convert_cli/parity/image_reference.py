"""Computes the reference's features for each image, with the unpatched model's own processor and vision tower."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convert_cli.errors import ConversionError, Error
from convert_cli.images.files import ImageFile
from convert_cli.parity import chunked_attention, sketches
from convert_cli.parity.image_probes import ImageProbes
from convert_cli.progress import Progress
from convert_cli.source import deferred
from convert_cli.tasks.probes import Probe

# The parts of a tower's result that reach the decoder.
_PASSED_ON = ("pooler_output", "deepstack_features")


@torch.no_grad()
def encoded(model: Any, found: ImageProbes, progress: Progress) -> dict[ImageFile, Any]:
    images, results = dict.fromkeys(image for shown in found.shown.values() for image in shown), {}
    accepted = inspect.signature(model.model.get_image_features).parameters
    for number, image in enumerate(images):
        progress("Running PyTorch on images", number, len(images))
        given = found.processor.run(found.processor.recipe.marker, [image], return_tensors="pt")
        try:
            result = _features(model, {name: value for name, value in given.items() if name in accepted})
        except Error:
            raise
        except Exception as error:
            raise ConversionError(f"transformers cannot run the tower. {type(error).__name__}: {error}") from error
        results[image] = type(result)(**{name: result[name] for name in _PASSED_ON if name in result})
    return results


def _features(model: Any, inputs: Mapping[str, Any]) -> Any:
    return chunked_attention.computed(lambda: model.model.get_image_features(**inputs, return_dict=True))


def sketch(result: Any) -> Tensor:
    """Of an image's features, laid side by side as the package's encoder gives them."""
    each = (result.pooler_output, *(getattr(result, "deepstack_features", None) or ()))
    return of_rows(torch.cat([deferred.whole(features[0]) for features in each], -1))


def of_rows(features: Tensor) -> Tensor:
    return sketches.sketch(features[None], 0, list(range(len(features))))


def showing(
    probes: Sequence[Probe], found: ImageProbes, model: Any, results: Mapping[ImageFile, Any]
) -> tuple[Probe, ...]:
    """The probes, of which those with images know what else to pass to the model."""
    accepted = inspect.signature(model.forward).parameters

    def inputs_of(name: str) -> Callable[[Tensor], dict[str, Any]]:
        joined = _joined([results[image] for image in found.shown[name]])
        given = {key: value for key, value in found.inputs[name].items() if key in accepted}

        def inputs(ids: Tensor) -> dict[str, Any]:
            kinds = {key: x for key, x in given.items() if key.endswith("token_type_ids")}
            own = given | {key: functional.pad(x, (0, ids.shape[1] - x.shape[1])) for key, x in kinds.items()}
            if hasattr(model.model, "get_rope_index"):
                # A model that is left to call this remembers the result, and applies it to the next probe's cache.
                own["position_ids"], _ = model.model.get_rope_index(ids, **own)
            return own | {"mm_encoder_outputs": {"image": joined}}

        return inputs

    return tuple(
        dataclasses.replace(probe, other_inputs=inputs_of(probe.name)) if probe.name in found.shown else probe
        for probe in probes
    )


def _joined(results: Sequence[Any]) -> Any:
    """What the tower gives for several images at once, from what it gives for each."""

    def join(each: Sequence[Any]) -> Any:
        return torch.cat(list(each)) if isinstance(each[0], Tensor) else [part for own in each for part in own]

    joined = type(results[0])(pooler_output=join([result.pooler_output for result in results]))
    if "deepstack_features" in results[0]:
        by_layer = zip(*(result.deepstack_features for result in results), strict=True)
        joined.deepstack_features = list(map(join, by_layer))
    return joined
