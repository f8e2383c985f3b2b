"""An estimate of the memory that a model takes on a device. docs/iphone.md gives the method."""

from dataclasses import dataclass

from convert_cli.device.activations import activations
from convert_cli.device.weights import Weights, by_format
from convert_cli.package import held_caches
from convert_cli.package.bundle import Bundle

# Core ML decompresses every weight ahead of time before this iOS ("What's New" in coremltools' guide to optimization).
_DECOMPRESSES_ON_THE_FLY = 17


@dataclass(frozen=True)
class Estimate:
    """The sizes are in bytes, with every package loaded, during the call that takes the most memory."""

    weights: int
    # With the caches that the caller holds.
    states: int
    activations: int
    logits: int
    logit_rows: int
    # What `activations` becomes when the head takes one position.
    layer_activations: int
    # What `weights` becomes where Core ML decompresses them all as it loads them.
    decompressed_weights: int
    formats: dict[str, Weights]

    @property
    def total(self) -> int:
        return self.weights + self.states + self.activations + self.logits

    @property
    def decompressed_total(self) -> int:
        return self.total - self.weights + self.decompressed_weights

    @property
    def is_compressed(self) -> bool:
        return any(held.bytes != held.decompressed_bytes for held in self.formats.values())

    @property
    def bits_per_weight(self) -> float:
        return sum(self.formats.values(), Weights()).bits


def estimate(bundle: Bundle) -> Estimate:
    whole, formats = bundle.whole, by_format(bundle.all_packages)
    weights = sum(formats.values(), Weights())
    functions = [(whole.functions[name], signature) for name, signature in whole.signatures.items()]
    held = {name for cache in held_caches.of(whole) for name in (cache.input, cache.output)}
    states = {
        value.name: value.type.bytes
        for function, _ in functions
        for value in function.body.inputs
        if value.type.kind == "state" or value.name in held
    }
    call = max((activations(*pair, held) for pair in functions), key=lambda call: call.peak_bytes + call.output_bytes)
    # A companion, such as an image encoder, runs before these packages and never at the same time.
    others = [other.activations + other.logits for other in map(estimate, bundle.companions.values())]
    return Estimate(
        weights=weights.bytes if whole.ios >= _DECOMPRESSES_ON_THE_FLY else weights.decompressed_bytes,
        states=sum(states.values()),
        activations=max([call.peak_bytes, *(other - call.output_bytes for other in others)]),
        logits=call.output_bytes,
        logit_rows=call.output_rows,
        layer_activations=max([call.layers_peak_bytes, *others]),
        decompressed_weights=weights.decompressed_bytes,
        formats=formats,
    )
