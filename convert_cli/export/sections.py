"""Cuts the graph at the ends of layers, and fingerprints each section so that equal ones are lowered once."""

import hashlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convert_cli.export import constants, neural_engine
from convert_cli.export.cache import EXTEND
from convert_cli.export.held_caches import reads_cache
from convert_cli.export.recurrent import RECALL, STORE
from convert_cli.export.tracing import LAYER_OUTPUT
from convert_cli.source.deferred import Deferred

_STATES = "states."

# Consecutive nodes, the path of their layer, and the layer's result.
_Run = tuple[list[Node], str | None, Node | None]
Place = Literal["before", "body", "after"]


@dataclass(frozen=True)
class Section:
    # The path of the layer, and its result. Both are None for what lies before, between or after the layers.
    layer: str | None
    hidden: Node | None
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    weights: tuple[Node, ...]
    states: tuple[Node, ...]
    outputs: tuple[Node, ...]
    fingerprint: str
    # In a plan for the Neural Engine, the sections before and after the body are the CPU's.
    place: Place = "body"

    @property
    def is_shared_cache(self) -> bool:
        """Whether it only extends a cache that other sections read. Each package that reads it keeps a copy."""
        return bool(self.nodes) and reads_cache(self.nodes[0]) and set(self.nodes) <= set(_views(self.nodes[0]))


def model_path(path: object) -> str:
    """A path within the step, as a path within the model."""
    return str(path).partition(".")[2]


def state_name(node: Node) -> str | None:
    is_state = node.op == "get_attr" and str(node.target).startswith(_STATES)
    return str(node.target).removeprefix(_STATES) if is_state else None


def cut(graph: Graph, most_weights: int | None = None, for_neural_engine: bool = False) -> tuple[Section, ...]:
    """The first section holds all that needs no weight: sizes, positions, masks and rotary tables.

    A run of nodes with more than `most_weights` elements of weights is cut further.
    """
    shared = _merge_equal_nodes(graph)
    free = _weightless(graph)
    before = [node for node in neural_engine.before_layers(graph) if node not in free] if for_neural_engine else []
    after = neural_engine.after_layers(graph) if for_neural_engine else []
    runs = list(_runs(graph, shared, {*free, *before, *after}))
    runs = [part for run in runs for part in _bounded(*run, most_weights) if part[0]]
    if most_weights:
        runs = [part for run in runs for part in _shared_caches_apart(*run) if part[0]]
    places: dict[Place, list[_Run]] = {
        "before": [part for part in _bounded(before, None, None, most_weights) if part[0]],
        "body": runs,
        "after": [(after, None, None)] if after else [],
    }
    places["before" if for_neural_engine else "body"].insert(0, (_by_first_use(graph, free), None, None))
    return tuple(_section(*run, place) for place, own in places.items() for run in own)


def _weightless(graph: Graph) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op == "call_function" and node.target not in (LAYER_OUTPUT, RECALL, STORE):
            sources = (source for source in node.all_input_nodes if source.op != "placeholder")
            if all(source in found or _is_plain_constant(source) for source in sources):
                found[node] = None
    return found


def _by_first_use(graph: Graph, free: dict[Node, None]) -> list[Node]:
    """Orders the weightless nodes by their first use, so that every run gives the same package.

    Models build masks and rotary tables in the order of a set of strings, which differs from process to process.
    """
    ordered: dict[Node, None] = {}

    def place(user: Node) -> None:
        for source in user.all_input_nodes:
            if source in free and source not in ordered:
                place(source)
                ordered[source] = None

    for node in graph.nodes:
        if node not in free:
            place(node)
    return [*ordered, *(node for node in free if node not in ordered)]


def _is_plain_constant(node: Node) -> bool:
    return node.op == "get_attr" and not isinstance(constants.value(node), Deferred)


def _bounded(nodes: list[Node], layer: str | None, hidden: Node | None, most: int | None) -> Iterator[_Run]:
    part: list[Node] = []
    held: dict[Node, int] = {}
    # A state belongs to one section, so no cut falls between its read and its write.
    open_states = 0
    for node in nodes:
        tensors = {source: constants.value(source) for source in node.all_input_nodes}
        needed = {source: tensor.numel() for source, tensor in tensors.items() if isinstance(tensor, Deferred)}
        if most and held and not open_states and needed.keys() - held.keys() and sum((held | needed).values()) > most:
            yield part, None, None
            part, held = [], {}
        part.append(node)
        held |= needed
        open_states += (node.target is RECALL) - (node.target is STORE)
    yield part, layer, hidden if hidden in part else None


def _shared_caches_apart(nodes: list[Node], layer: str | None, hidden: Node | None) -> Iterator[_Run]:
    """A cache that is read beyond this run gets a section of its own, so no package returns a slice of a state."""
    members, taken = set(nodes), set()
    part: list[Node] = []
    for node in nodes:
        views = [view for view in _views(node) if view in members] if reads_cache(node) else []
        if any(user not in members for view in views for user in view.users):
            yield from ((part, None, None), (views, None, None))
            part = []
            taken.update(views)
        elif node not in taken:
            part.append(node)
    yield part, layer, hidden if hidden in part else None


def _views(cache: Node) -> list[Node]:
    """A cache's contents, and the nodes that only lay them out in another order."""
    found = [cache]
    for node in found if cache.target is EXTEND else ():
        found += (user for user in node.users if user.target is torch.ops.aten.permute.default)
    return found


def _identity(node: Node) -> Any:
    """A key that is equal for equal constants."""
    tensor = constants.value(node)
    if isinstance(tensor, Deferred) or state_name(node):
        return id(tensor)
    if "digest" not in node.meta:
        content = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        node.meta["digest"] = f"{tensor.dtype}{tuple(tensor.shape)}{hashlib.sha256(content.tobytes()).hexdigest()}"
    return node.meta["digest"]


def _merge_equal_nodes(graph: Graph) -> set[Node]:
    """Merges the nodes that compute the same, and returns those that now serve more than one layer."""
    seen: dict[Any, tuple[Node, int]] = {}
    shared, layer = set(), 0
    for node in list(graph.nodes):
        if node.target is LAYER_OUTPUT:
            layer += 1
        elif node.op in ("get_attr", "call_function") and not _transposes_held_cache(node):
            key = _identity(node) if node.op == "get_attr" else (node.target, repr((node.args, node.kwargs)))
            earlier, its_layer = seen.setdefault(key, (node, layer))
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
                if node.meta.get("fp32"):
                    earlier.meta["fp32"] = True
                if its_layer != layer:
                    shared.add(earlier)
    return shared


def _transposes_held_cache(node: Node) -> bool:
    """Each layer keeps its own such op, which then becomes a flag of its product and copies nothing."""
    source = node.all_input_nodes[0] if node.target is torch.ops.aten.permute.default else None
    return source is not None and source.target is not EXTEND and reads_cache(source)


def _runs(graph: Graph, shared: set[Node], elsewhere: set[Node]) -> Iterator[_Run]:
    """Divides the nodes by layer. What need not be in a layer goes ahead of it, so the first equals the others."""
    span: list[Node] = []
    for node in list(graph.nodes):
        if node.target is LAYER_OUTPUT:
            hidden, path = node.args
            inside: dict[Node, None] = {}
            for member in span:
                is_own = f"{member.meta.get('module')}.".startswith(f"{path}.") and member not in shared
                is_own &= member.target is not operator.getitem
                if is_own or any(source in inside for source in member.all_input_nodes):
                    inside[member] = None
            node.replace_all_uses_with(hidden)
            graph.erase_node(node)
            yield [member for member in span if member not in inside], None, None
            yield list(inside), path, hidden
            span = []
        elif node.op == "call_function" and node not in elsewhere:
            span.append(node)
    yield span, None, None


def _section(nodes: list[Node], layer: str | None, hidden: Node | None, place: Place) -> Section:
    names = {node: f"node {number}" for number, node in enumerate(nodes)}
    groups: dict[str, list[Node]] = {"input": [], "weight": [], "state": []}
    outputs = [node for node in nodes if node is hidden or any(user not in names for user in node.users)]
    for source in (source for node in nodes for source in node.all_input_nodes):
        if source in names:
            continue
        tensor = constants.value(source)
        if tensor is None or isinstance(tensor, Deferred) or state_name(source):
            role = "input" if tensor is None else "state" if state_name(source) else "weight"
            fake = source.meta["val"]
            kind = (fake.dtype, fake.shape) if isinstance(fake, torch.Tensor) else fake
            names[source] = f"{role} {len(groups[role])} {kind}"
            groups[role].append(source)
        else:
            names[source] = _identity(source)
    body = [
        (node.target, map_arg((node.args, node.kwargs), names.__getitem__), node.meta.get("fp32", False))
        for node in nodes
    ]
    fingerprint = hashlib.sha256(repr((body, [names[node] for node in outputs])).encode()).hexdigest()
    inputs, weights, states = map(tuple, groups.values())
    return Section(layer, hidden, tuple(nodes), inputs, weights, states, tuple(outputs), fingerprint, place)
