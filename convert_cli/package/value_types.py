"""The types of a program's values, under the names that MIL gives them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from convert_cli.errors import InputError

# A dimension is None where it is known only at run time.
Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Element:
    """An element type: its width when stored, the numpy type that holds it, and its code in a weight file."""

    bits: int
    numpy: type[np.generic]
    blob_code: int | None = None


ELEMENTS = {
    "bool": Element(8, np.bool_),
    "string": Element(0, np.str_),
    "fp16": Element(16, np.float16, 1),
    "fp32": Element(32, np.float32, 2),
    "fp64": Element(64, np.float64),
    "int4": Element(4, np.int8, 8),
    "int8": Element(8, np.int8, 4),
    "int16": Element(16, np.int16, 6),
    "int32": Element(32, np.int32, 14),
    "int64": Element(64, np.int64),
    "uint1": Element(1, np.uint8, 9),
    "uint2": Element(2, np.uint8, 10),
    "uint3": Element(3, np.uint8, 12),
    "uint4": Element(4, np.uint8, 11),
    "uint6": Element(6, np.uint8, 13),
    "uint8": Element(8, np.uint8, 3),
    "uint16": Element(16, np.uint16, 7),
    "uint32": Element(32, np.uint32, 15),
}


@dataclass(frozen=True)
class ValueType:
    """A tensor, or a state, list or dictionary of such tensors. A scalar is a tensor of shape ()."""

    dtype: str
    shape: Shape
    kind: str = "tensor"

    @classmethod
    def decode(cls, message: Any) -> "ValueType":
        match message.WhichOneof("type"):
            case "tensorType":
                tensor = message.tensorType
                shape = tuple(dim.constant.size if dim.HasField("constant") else None for dim in tensor.dimensions)
                if tensor.rank != len(shape):
                    raise InputError(f"a tensor of rank {tensor.rank} has {len(shape)} dimensions")
                return cls(_dtype(tensor), shape)
            case "stateType":
                kind, inner = "state", message.stateType.wrappedType
            case "listType":
                kind, inner = "list", message.listType.type
            case "dictionaryType":
                kind, inner = "dictionary", message.dictionaryType.valueType
            case other:
                raise InputError(f"a value has the type {other}, which coremltools does not write")
        element = cls.decode(inner)
        return cls(element.dtype, element.shape, kind)

    @property
    def count(self) -> int:
        """The number of elements, taking an unknown dimension as 1."""
        return math.prod(1 if size is None else size for size in self.shape)

    @property
    def bytes(self) -> int:
        return -(-self.count * ELEMENTS[self.dtype].bits // 8)

    def admits(self, shape: Shape) -> bool:
        """Whether the ranks agree, and every dimension that both shapes know."""
        return len(shape) == len(self.shape) and all(
            ours is None or theirs is None or ours == theirs for ours, theirs in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        tensor = f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"
        return tensor if self.kind == "tensor" else f"{self.kind}<{tensor}>"


def _dtype(tensor: Any) -> str:
    known = tensor.DESCRIPTOR.fields_by_name["dataType"].enum_type.values_by_number.get(tensor.dataType)
    name = known.name.lower().replace("float", "fp") if known else str(tensor.dataType)
    if name not in ELEMENTS:
        raise InputError(f"a tensor has the element type {name}, which coremltools does not write")
    return name
