"""Makes the repairs that the measurements call for, the cheapest first. A model that needs none is left as it is."""

from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from convert_cli.export.recurrent import RECALL
from convert_cli.export.tracing import LAYER_OUTPUT
from convert_cli.precision import (
    attention,
    attention_repairs,
    bounds,
    folding,
    layer_norms,
    logits,
    nodes,
    overflow,
    ranges,
    scaling,
)
from convert_cli.precision.measuring import Measurements
from convert_cli.precision.regions import Regions
from convert_cli.repairs import Repair


@dataclass(frozen=True)
class Repaired:
    graph: Graph
    repairs: tuple[Repair, ...] = ()
    # The fraction of its true values that the residual stream carries.
    stream_scale: float = 1.0


@torch.no_grad()
def repair(original: Graph, measured: Measurements, precision: str, has_fp16_output: bool = False) -> Repaired:
    """Works on a copy. An fp32 package needs repairs only for its states, and for an output that is fp16."""
    graph, is_fp16 = Graph(), precision == "fp16"
    graph.output(graph.graph_copy(original, {}))
    keys, spans = ranges.keys(graph), ranges.by_node(graph, measured.ranges)
    bounds.apply(spans)
    repairs: list[Repair] = []

    attentions = list(attention.find(graph))
    for found in attentions:
        if errors := measured.attention.get(keys[found.softmax]):
            repairs += attention_repairs.repair(found, errors, precision, spans)
    if (is_fp16 or has_fp16_output) and measured.offset and (head := logits.OutputHead.find(graph)):
        repairs += logits.centre(head, measured.offset, spans)

    scores = {node for found in attentions if not found.is_fused for node in found.scoring}
    exempt = scores | overflow.harmless(spans)
    in_states = {node for node in spans if node.target in (RECALL, *nodes.STATE_WRITES)}
    in_fp16 = in_states | {node for node in spans if is_fp16 and node not in exempt and not nodes.is_fp32(node)}
    regions = Regions(spans, scores)
    factors: dict[Node, float] = {}
    for members, factor, scaled in scaling.choose(regions, spans, in_fp16):
        factors |= dict.fromkeys(members, factor)
        repairs.append(scaled)
    stream_scale = next((factor for node, factor in factors.items() if node.target is LAYER_OUTPUT), 1.0)
    repairs += folding.fold(regions, factors, spans, is_fp16)

    if is_fp16:
        repairs += layer_norms.unfuse(spans)
    repairs += overflow.contain(spans, exempt, is_fp16)
    overflow.narrow_output(graph)
    attention_repairs.split_keys(spans)
    graph.eliminate_dead_code()
    return Repaired(graph, tuple(dict.fromkeys(repairs)), stream_scale)
