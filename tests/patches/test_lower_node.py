"""`prepare` and `lower_node` as a caller uses them without `ct.convert`."""

from collections import Counter

import coremltools as ct
import numpy as np
import pytest
import sympy
import torch
import torch.nn.functional as F
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, get_new_symbol
from coremltools.converters.mil.mil.ops.defs.iOS15.tensor_transformation import reshape
from coremltools.converters.mil.mil.types.symbolic import is_symbolic
from torch.export import Dim

import coreml_patches
from coreml_patches.mil_types import sizes_that_keep_volume

aten = torch.ops.aten


@torch.library.custom_op("test_lower_node::halve", mutates_args=())
def halve(x: torch.Tensor, times: int) -> torch.Tensor:
    return x / 2**times


halve.register_fake(lambda x, times: torch.empty_like(x))


def prepared(function, *inputs, dynamic=False):
    module = type("Calls", (torch.nn.Module,), {"forward": lambda self, tensors: function(*tensors)})()
    shapes = ([{0: Dim("rows", min=3, max=64)}, *[None] * (len(inputs) - 1)],) if dynamic else None
    return coreml_patches.prepare(torch.export.export(module, (list(inputs),), dynamic_shapes=shapes))


def targets(program):
    return [node.target for node in program.graph.nodes if node.op == "call_function"]


def lower(program, target=ct.target.iOS18):
    """(the results, the ops but constants). Every input after the first is a compressed weight."""
    first, *weights = program.graph.find_nodes(op="placeholder")
    shape = [size if isinstance(size, int) else get_new_symbol() for size in first.meta["val"].shape]
    with coreml_patches.applied(), Function({"x": mb.placeholder(shape)}, opset_version=target) as function:
        values = {first: function.inputs["x"]}
        for node in weights:
            data = np.ones(node.meta["val"].shape, np.int8)
            values[node] = mb.constexpr_affine_dequantize(quantized_data=data, zero_point=np.int8(0), scale=0.5, axis=0)
        for node in program.graph.nodes:
            if node.op == "call_function":
                values[node] = coreml_patches.lower_node(node, values)
    ops = Counter(op.op_type for op in function.operations if not op.op_type.startswith("const"))
    return [values[node] for node in program.graph.output_node().args[0]], ops


def test_prepare_leaves_no_node_that_changes_nothing():
    def function(x):
        y = F.dropout(x.to(torch.float32).T.contiguous(), 0.5, training=False).expand(4, 3)[:]
        return torch.cat([torch.zeros(0), y]).view(12).neg()

    program = prepared(function, torch.ones(3, 4))
    assert targets(program) == [aten.permute.default, aten.reshape.default, aten.neg.default]
    x = torch.randn(3, 4)
    assert torch.equal(program.module()([x]), function(x))


def test_bitwise_ops_become_logical_only_on_bools():
    program = prepared(lambda a, b, n: (~(a & b | a ^ b), a & n, ~n), *torch.ones(2, 3).bool(), torch.ones(3).int())
    logical = [aten.logical_and, aten.logical_xor, aten.logical_or, aten.logical_not]
    assert [target.overloadpacket for target in targets(program)] == [*logical, aten.bitwise_and, aten.bitwise_not]


def test_a_custom_op_passes_through_and_takes_a_lowering_from_outside():
    program = prepared(lambda x: halve(x, 3), torch.ones(3))
    with pytest.raises(coreml_patches.UnsupportedOps, match=r"test_lower_node\.halve"):
        coreml_patches.check_supported(program.graph)
    coreml_patches.lowers(torch.ops.test_lower_node.halve.default)(lambda node, x, times: mb.mul(x=x, y=0.5**times))
    (result,), _ = lower(program)
    assert result.op.y.val == 0.125


@pytest.mark.parametrize("target", [ct.target.iOS16, ct.target.iOS26])
def test_a_weight_without_a_value_feeds_its_op_directly(target):
    def function(x, matrix, vector, kernel):
        return F.conv1d(F.layer_norm(F.linear(x, matrix, vector), [4], vector, vector), kernel, vector, dilation=2)

    program = prepared(
        function, torch.ones(3, 4, 4), torch.ones(4, 4), torch.ones(4), torch.ones(4, 4, 2), dynamic=True
    )
    assert lower(program, target)[1] == {"linear": 1, "layer_norm": 1, "conv": 1}


def test_a_computed_weight_makes_a_matmul():
    assert lower(prepared(lambda x, w: F.linear(x, w * 2), torch.ones(3, 4), torch.ones(5, 4)))[1] == {
        "mul": 1,
        "matmul": 1,
    }


def test_static_sizes_stay_static_beside_symbolic_ones():
    def function(x):
        rows = x.shape[0]
        views = x.view(rows, 2, 3), x[-2:], x[:2], x[1:, :4], x[:, None].expand(rows, 5, 6), x[rows - 1]
        return *views, torch.zeros(torch.sym_max(rows, 9), 2), torch.where(x > 0, 1.0, 0.0)

    program = prepared(function, torch.ones(5, 6), dynamic=True)
    traced = [node.meta["val"].shape for node in program.graph.output_node().args[0]]
    assert [[None if is_symbolic(size) else size for size in result.shape] for result in lower(program)[0]] == [
        [size if isinstance(size, int) else None for size in shape] for shape in traced
    ]


def test_the_quick_reshape_inference_agrees_with_coremltools():
    a, b, new, other = sympy.symbols("a b new other", positive=True)
    for volume, sizes in [
        (6 * a, [new, 2, 3]),
        (a * b, [b, new]),
        (4 * a, [a, new]),
        (a * b, [new, other]),
        (12, [new, 4]),
    ]:
        assert sizes_that_keep_volume(volume, sizes) == reshape.enforce_volumetric_constraint(volume, sizes)
