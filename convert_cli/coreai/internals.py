"""The private names of Apple's coreai-core and coreai-torch. An upgrade of either begins with reading this file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# The authoring package must be imported first, because it and the dialect import each other.
from coreai.authoring import AIModelAsset, AIProgram, Context

# isort: split
from coreai._compiler import ir
from coreai._compiler._mlir_libs._coreaiIR._bindings.compiler import run_pre_compilation_rewrite
from coreai._compiler._mlir_libs._coreaiIR._bindings.mlir.dialects.coreai import register_should_const_folding_hook
from coreai._compiler.dialects import coreai as ops
from coreai.authoring.asset import _COREAI_PRODUCER

__all__ = ["ir", "ops"]

# These attributes of a function's argument give its name and, for a state, the name of the result that replaces it.
NAME, MUTATION = "coreai.name", "MutableBuffers.buffer_mutation"


@contextmanager
def context() -> Iterator[None]:
    """Ops are made and read inside this. They have no locations, which would hold paths of this machine."""
    with Context(), ir.Location.unknown():
        yield


def load(bytecode: Path) -> Any:
    return AIProgram._load_bytecode(bytecode, ir.Context.current)._module._mlir_module


def optimise(module: Any) -> None:
    """Apple's last step before saving. It tidies the program, and turns each state's updates into writes in place."""
    run_pre_compilation_rewrite(module=module)


def save(module: Any, bytecode: Path) -> None:
    """Saves the ops as they are. Apple's writer would compute with constants, whose blobs are still empty."""
    register_should_const_folding_hook(callable=lambda op: False, context=module.context)
    AIProgram._from_mlir_module(module)._save_bytecode(bytecode)


def save_asset(module: Any, path: Path) -> Any:
    return AIProgram._from_mlir_module(module).save_asset(path)


def create_asset(path: Path, **described: str) -> None:
    """An asset without its program. Unlike Apple's own it has no date, so that a conversion gives the same bytes."""

    def describe(metadata: Any) -> None:
        for name, value in (described | {"_producer": _COREAI_PRODUCER}).items():
            setattr(metadata, name, value)

    path.mkdir(parents=True)
    AIModelAsset._create(path).update_metadata(describe)


def torch_lowerings() -> Mapping[str, Callable[..., Any]]:
    """The converter's function for each op that it knows, by a name such as `add.Tensor`. This imports torch."""
    from coreai_torch._aten_to_core import _aten_to_core_resolver

    return _aten_to_core_resolver


def composite_declaration(name: str, inputs: list[str], attributes: dict[str, Any]) -> Any:
    from coreai_torch import generate_composite_decl

    return generate_composite_decl(ir.Context.current, name, inputs, ["output"], dict(attributes))
