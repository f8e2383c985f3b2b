"""What a saved program takes, holds and computes, and what it costs on a device."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from convert_cli.coreai import values
from convert_cli.coreai.bundle import AIBundle
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.program import DECODERS, Program, blob_name, callee, composite_name, stored_bytes
from convert_cli.coreai.values import Value

_NAMES = {"f16": "fp16", "f32": "fp32", "si32": "int32", "ui16": "uint16", "ui32": "uint32", "i1": "bool"}
# Apple's engines feed a prompt of up to this many tokens in one call, and a longer one in shorter chunks.
_MOST_IN_A_CALL = 1024


@dataclass(frozen=True)
class Argument:
    dtype: str
    # A flexible size is None.
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join('any' if size is None else str(size) for size in self.shape)}]"

    def bytes(self, flexible: int) -> int:
        return math.prod(size or flexible for size in self.shape) * (2 if self.dtype == "fp16" else 4)


@dataclass(frozen=True)
class Summary:
    functions: tuple[str, ...]
    inputs: dict[str, Argument]
    outputs: dict[str, Argument]
    states: dict[str, Argument]
    # The bytes of each weight, by its format.
    weights: dict[str, list[int]]
    weight_count: int
    # The ops by the type that they compute in, and then by kind. A composite op counts as one.
    ops: dict[str, Counter[str]]
    composites: Counter[str]
    # The bytes of weights that decoding one token reads.
    read_per_token: int
    # The blobs that are not of the size that their types need.
    wrong_sizes: tuple[str, ...]

    @property
    def can_rewind(self) -> bool:
        """Apple's engines take a state of a fixed shape for a recurrent one, and then never go back in a text."""
        return all(None in state.shape for state in self.states.values())

    def memory(self, context: int) -> dict[str, int]:
        """The bytes with a full context and the longest call. Activations are not counted."""
        return {
            "weights": sum(map(sum, self.weights.values())),
            "states": sum(state.bytes(context) for state in self.states.values()),
            "logits": sum(output.bytes(min(context, _MOST_IN_A_CALL)) for output in self.outputs.values()),
        }


def summarise(bundle: AIBundle) -> Summary:
    with bundle.program() as program:
        kinds: dict[str, Counter[str]] = defaultdict(Counter)
        composites: Counter[str] = Counter()
        weights: dict[str, list[int]] = defaultdict(list)
        count, read = 0, 0.0
        chosen = [program.values[name].type.shape[-1] for name in bundle.choices if name in program.values]
        for op in program.ops:
            if found := _weight(op):
                weights[found[0]].append(found[1])
                count += math.prod(op.result.type.shape)
                read += found[1] * _share_read(program, op.result, chosen[-1] if chosen else 0)
            elif op.name != "coreai.constant" and isinstance(op.results[0].type, ir.RankedTensorType):
                name = composite_name(program.graphs[called]) if (called := callee(op)) else ""
                composites.update([name] * bool(name))
                kinds[_feature(op.results[0].type).dtype][name or op.name.rpartition(".")[2]] += 1
        types = {name: value.type for name, value in program.arguments.items()}
        states = {name: kind.inner_type for name, kind in types.items() if isinstance(kind, ops.HandleType)}
        blobs = {blob_name(value): stored_bytes(value) for value in program.names if blob_name(value)}
        return Summary(
            tuple(name for name, graph in program.graphs.items() if "composite_decl" not in graph.attributes),
            {name: _feature(kind) for name, kind in types.items() if name not in states},
            {name: _feature(x.type) for name, x in program.results.items() if isinstance(x.type, ir.RankedTensorType)},
            {name: _feature(kind) for name, kind in states.items()},
            dict(weights),
            count,
            dict(kinds),
            composites,
            int(read),
            tuple(name for name, blob in bundle.file.blobs.items() if blobs.get(name, blob.size) != blob.size),
        )


def _feature(kind: ir.RankedTensorType) -> Argument:
    dtype = str(kind.element_type)
    return Argument(_NAMES.get(dtype, dtype), tuple(size if size >= 0 else None for size in kind.shape))


def _weight(op: values.Op) -> tuple[str, int] | None:
    """The format and the bytes of the weight that the op gives."""
    if op.name in DECODERS:
        codes = values.element(op.operands[0])
        name = f"{'lut' if codes.startswith('u') else 'int'}{codes[2:]}"
        return name, sum(stored_bytes(value) for value in op.operands if blob_name(value))
    if blob_name(op.results[0]) and not any(use.owner.name in DECODERS for use in op.result.uses):
        return _feature(op.result.type).dtype, stored_bytes(op.result)
    return None


def _share_read(program: Program, weight: Value, chosen: int) -> float:
    """A lookup table counts for nothing, and experts for the share that is chosen."""
    shares = [0.0]
    for op in (use.owner.operation for use in weight.uses):
        if op.name in ("coreai.cast", "coreai.transpose"):
            shares.append(_share_read(program, op.result, chosen))
        elif (called := callee(op)) and composite_name(program.graphs[called]) == "gather_mm":
            shares.append(chosen / weight.type.shape[0])
        elif op.name != "coreai.gather_nd":
            shares.append(1.0)
    return max(shares)
