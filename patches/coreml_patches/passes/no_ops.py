"""Removes the nodes that change no value."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from coreml_patches.limits import is_empty
from coreml_patches.rewriting import argument, is_call

aten = torch.ops.aten

ASSERTIONS = (
    aten._assert_tensor_metadata.default,
    aten._assert_scalar.default,
    aten._assert_async.default,
    aten._assert_async.msg,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
COPIES = (aten.alias.default, aten.clone.default, aten.detach.default, aten.lift_fresh_copy.default)
_COPIES_UNLESS_THE_TYPE_CHANGES = (aten._to_copy, aten.expand, aten.reshape, aten.slice, aten.repeat)


def remove(graph: Graph) -> None:
    for node in graph.nodes:
        if is_call(node, *ASSERTIONS):
            graph.erase_node(node)
            continue
        if is_call(node, aten.view.default):
            # Without the copies, an input's strides may not allow a view.
            node.target = aten.reshape.default
        if is_call(node, aten.cat.default) and not is_empty(node):
            node.update_arg(0, [part for part in node.args[0] if not is_empty(part)])
        source = _copied(node)
        if source is not None:
            # The program's signature names its outputs, so those stay.
            node.replace_all_uses_with(source, delete_user_cb=lambda user: user.op != "output")


def _copied(node: Node) -> Node | None:
    """The input that `node` equals, if there is one."""
    if is_call(node, *COPIES):
        return node.all_input_nodes[0]
    if is_call(node, aten.cat.default) and len(argument(node, "tensors")) == 1:
        source = node.all_input_nodes[0]
    elif is_call(node, aten.copy.default):
        source = argument(node, "src")
    elif is_call(node, *_COPIES_UNLESS_THE_TYPE_CHANGES):
        source = node.all_input_nodes[0]
    else:
        return None
    before, after = source.meta["val"], node.meta["val"]
    same = before.dtype == after.dtype and statically_known_true(sym_eq(tuple(before.shape), tuple(after.shape)))
    return source if same else None
