"""Routes `ct.convert` of an exported program through `lower_node`."""

from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var
from torch.export import ExportedProgram
from torch.fx import Node

from coreml_patches import stock
from coreml_patches.dispatch import check_supported, lower_node
from coreml_patches.errors import Inexpressible, Limit
from coreml_patches.limits import check_tensor

KIND = "fx_node"

_read_program = stock.IRGraph.from_exir


def sanitise(kind: str) -> str:
    """coremltools strips a dunder's underscores before the namespace and overload, so `aten::__or__.Tensor` is lost."""
    return stock.sanitise(stock.sanitise(kind)) if "__" in kind else stock.sanitise(kind)


def read_program(exir: ExportedProgram, cut_at_symbols: list[str] | None = None) -> Any:
    """coremltools stops at the first unsupported op, and does not say where it is."""
    check_supported(exir.graph)
    inputs = set(exir.graph_signature.user_inputs)
    for node in (
        *(node for node in exir.graph.nodes if node.name in inputs),
        *exir.graph.output_node().all_input_nodes,
    ):
        check_tensor(node)
        if getattr(getattr(node.meta.get("val"), "dtype", None), "is_complex", False):
            raise Inexpressible(Limit.COMPLEX, node.name)
    return _read_program(exir, cut_at_symbols)


def read_node(node: Node) -> Any:
    """coremltools' own record of a node drops its overload, and some arguments."""
    inputs = [source.name for source in node.all_input_nodes]
    return stock.IRNode(
        kind=KIND, name=node.name, inputs=inputs, outputs=[node.name], attr={KIND: node}, meta=node.meta
    )


def convert_node(context: Any, record: Any) -> None:
    node = record.attr[KIND]
    values = {source: context[source.name] for source in node.all_input_nodes}
    result = lower_node(node, values)
    if isinstance(result, Var):
        if not any(result is value for value in values.values()):
            result.name = node.name
        elif any(user.op == "output" for user in node.users):
            # An output needs a name of its own, and cannot also be an input.
            result = mb.identity(x=result, name=node.name)
    context.add(result, torch_name=node.name)
