"""A device runs a composite op by its name and attributes, and Linux runs its body. Both must mean the same."""

import re

import numpy as np
import pytest
import torch
from coreai_torch import composite_ops

from convert_cli.coreai import internals
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.lower import composites
from convert_cli.coreai.run import engine
from convert_cli.coreai.values import tensor_type

pytestmark = pytest.mark.filterwarnings("ignore:::coreai_torch")

APPLES = {
    "scaled_dot_product_attention": composite_ops.SDPA,
    "rms_norm": lambda axes, eps: composite_ops.RMSNormImpl(eps),
    "rope": composite_ops.RoPE,
    "gather_mm": composite_ops.GatherMM,
}
ATTENDED = (1, 4, 3, 8), (1, 2, 7, 8), (1, 2, 7, 6)
CASES = [
    (lambda *x: composites.attention(*x, scale=None), ATTENDED),
    (lambda *x: composites.attention(*x, scale=0.75, window=3), ATTENDED),
    (lambda *x: composites.rms_norm(*x, eps=0.25), [(1, 3, 8), (8,)]),
    (composites.rope, [(1, 2, 3, 8), (1, 1, 3, 8), (1, 1, 3, 8)]),
    (lambda x, matrices: composites.gather_mm(x, matrices, ops.constant([2, 0, 2])), [(3, 1, 4), (3, 4, 5)]),
]


def declared(graph):
    text = str(graph.attributes["composite_decl"])
    found = dict(re.findall(r"(\w+) = ([-+.\w]+)", text.partition("op_attrs")[2]))
    del found["version"]
    attributes = {name: value == "true" if value.isalpha() else float(value) for name, value in found.items()}
    whole = {name: int(value) for name, value in attributes.items() if name in ("window_size", "num_batch_axes")}
    return APPLES[text.split('"')[1]](**attributes | whole), re.findall(r'"(\w+)"', text.partition("output_names")[0])[
        1:
    ]


@pytest.fixture(scope="module")
def computed(tmp_path_factory):
    """For each case: Apple's module, and the operands and the result of our call on Apple's runtime."""
    random, results, modules = np.random.default_rng(0), {}, []
    with internals.context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            main = ops.GraphOp("main", [tensor_type([1, 1], "si32")], [], ["position_ids"])
            with main.block:
                for number, (composite, shapes) in enumerate(CASES):
                    call = composite(*(ops.constant(random.normal(size=shape).astype(np.float32)) for shape in shapes))
                    apples, names = declared(module.body.operations[0])
                    modules.append((apples, names))
                    given = zip((*names, "result"), (*call.owner.operands, call), strict=True)
                    results |= {f"{name}_{number}": value for name, value in given}
            main.outputs_spec = [*results.items(), ("logits", main.arguments[0])]
        internals.save_asset(module, asset := tmp_path_factory.mktemp("composites") / "a.aimodel")
    process = engine._Process()
    process.ask("load_saved", "main", asset)
    return modules, process.ask(
        "predict", "main", 0, {"position_ids": np.zeros((1, 1), np.int32)}, 1, [0], list(results)
    )


@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_body_computes_what_apples_module_does_with_the_saved_attributes(computed, number):
    modules, values = computed
    apples, names = modules[number]
    expected = apples(**{name: torch.from_numpy(values[f"{name}_{number}"].copy()) for name in names})
    np.testing.assert_allclose(values[f"result_{number}"], expected, atol=1e-5)
