"""The weights of some packages, by format. Only their declared types are read."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from convert_cli.package.blob_reader import Blob
from convert_cli.package.program import Value
from convert_cli.package.reader import Package
from convert_cli.package.value_types import ELEMENTS


@dataclass(frozen=True)
class Weights:
    tensors: int = 0
    count: int = 0
    # With scales and palettes.
    bytes: int = 0
    decompressed_bytes: int = 0

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            self.tensors + other.tensors,
            self.count + other.count,
            self.bytes + other.bytes,
            self.decompressed_bytes + other.decompressed_bytes,
        )

    @property
    def bits(self) -> float:
        return 8 * self.bytes / self.count if self.count else 0.0


def by_format(packages: Iterable[Package]) -> dict[str, Weights]:
    """Largest first. What a package's functions share counts once, and what two packages both hold counts twice."""
    distinct: dict[Hashable, tuple[Value, list[Value]]] = {}
    for package in packages:
        for function in package.functions.values():
            ops = (op for op in function.body.walk() if not op.is_constexpr)
            for value in {value for op in ops for values in op.inputs.values() for value in values}:
                if isinstance(value.data, Blob) or (value.producer and value.producer.is_constexpr):
                    stored = _stored(value)
                    distinct[tuple(_place(part) for part in stored)] = value, stored
    formats: dict[str, Weights] = defaultdict(Weights)
    for value, stored in distinct.values():
        size = sum(part.type.bytes for part in stored)
        formats[format_of(value)] += Weights(1, value.type.count, size, value.type.bytes)
    return dict(sorted(formats.items(), key=lambda entry: (-entry[1].bytes, entry[0])))


def format_of(weight: Value) -> str:
    """As --weights names it."""
    op = weight.producer
    if op is None:
        return weight.type.dtype
    if op.type == "constexpr_lut_to_dense":
        # From iOS 18 a palette's entries are vectors, and lie along the axis before the last.
        shape = op.inputs["lut"][0].type.shape
        return f"lut{((shape[-2:] or (1,))[0] or 1).bit_length() - 1}"
    for name in ("data", "quantized_data"):
        if name in op.inputs:
            codes = op.inputs[name][0]
            return format_of(codes) if codes.producer else f"int{ELEMENTS[codes.type.dtype].bits}"
    return op.type.removeprefix("constexpr_")


def _stored(weight: Value) -> list[Value]:
    if weight.producer is None:
        return [weight]
    return [part for operand in weight.producer.uses() for part in _stored(operand)]


def _place(constant: Value) -> Hashable:
    data = constant.data
    return (data.file, data.start) if isinstance(data, Blob) else id(data)
