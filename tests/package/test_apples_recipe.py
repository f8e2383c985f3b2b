"""Our default package beside what unpatched `ct.convert` makes of the stateful recipe in Apple's Llama 3.1 article."""

from collections import Counter

import coremltools as ct
import numpy as np
import pytest
import torch

from convert_cli.package.reader import Package
from convert_cli.simulator.simulator import Simulator
from convert_cli.tasks import stateful
from tests import tiny as checkpoints

CONTEXT = 64
LAYERS = 4
# Each difference: its reason, how often it occurs, the ops that only we have, and those that only the recipe has.
DIFFERENCES = [
    ("A norm divides by its row's largest value first, so that the squares fit fp16.", 2 * LAYERS + 1,
     "abs reduce_max clip real_div square real_div square", "pow"),
    ("Query heads that share keys are stacked, so that no cache is repeated.", LAYERS,
     "reshape reshape", "expand_dims tile reshape expand_dims tile reshape"),
    ("The mask is repeated for the stacked heads, once for all layers.", 1, "tile", ""),
    ("Each slice of a state has its own read. The recipe updates what the layer before read back.", LAYERS - 1,
     "read_state read_state", ""),
    ("A layer has several rows of our states, so the end of its slice differs from the first layer's too.", LAYERS - 1,
     "concat", ""),
    ("Sizes are sliced from a shape and stay scalars. coremltools gathers them in 16 bits.", 1,
     "slice_by_index slice_by_index", "cast gather cast cast gather cast expand_dims expand_dims"),
    ("Rotary angles count from the text's start, and are an fp32 product, since fp16 rounds positions past 2,048.", 1,
     "sub add expand_dims mul cast expand_dims cast expand_dims", "linear"),
    ("The flag for position 0 tells Apple's caller from swift-transformers.", 1,
     "slice_by_index less cast greater cast equal cast read_state slice_by_index mul maximum "
     "read_state slice_update write_state read_state slice_by_index reshape sub cast", ""),
    ("The package builds its own mask, because swift-transformers passes one of zeros.", 1,
     "range_1d range_1d reshape less_equal greater_equal logical_and logical_not cast mul", ""),
    ("Token ids stay in 32 bits, and a negative one counts from the table's end, as in coremltools' own pass.", 1,
     "greater_equal add select", "cast"),
]  # fmt: skip


class Recipe(torch.nn.Module):
    """Two caches for all layers, written by slices at a place that the mask's width gives, and fused attention."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        for name in ("keyCache", "valueCache"):
            self.register_buffer(name, torch.zeros(len(model.model.layers), 1, 2, CONTEXT, 16))

    def forward(self, ids, mask):
        decoder, end = self.model.model, mask.shape[-1]
        begin = end - ids.shape[-1]
        angles = torch.arange(begin, end).float()[:, None] @ decoder.rotary_emb.inv_freq[None]
        angles, x = torch.cat([angles, angles], -1), decoder.embed_tokens(ids)
        for number, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            parts = ((own.q_proj, 4), (own.k_proj, 2), (own.v_proj, 2))
            q, k, v = (part(normed).view(1, -1, heads, 16).transpose(1, 2) for part, heads in parts)
            q, k = (y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], -1) * angles.sin() for y in (q, k))
            self.keyCache[number, :, :2, begin:end, :] = k
            self.valueCache[number, :, :2, begin:end, :] = v
            seen = (cache[number, :, :, :end, :] for cache in (self.keyCache, self.valueCache))
            k, v = (y[:, :, None].repeat(1, 1, 2, 1, 1).reshape(1, 4, -1, 16) for y in seen)
            attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
            x = x + own.o_proj(attended.transpose(1, 2).reshape(1, -1, 64))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(decoder.norm(x))


@pytest.fixture(scope="module")
def packages(converted, tmp_path_factory, torchscript):
    recipe, path = Recipe(checkpoints.build("llama")).eval(), tmp_path_factory.mktemp("recipe") / "a.mlpackage"
    with torch.no_grad():
        traced = torch.jit.trace(recipe, (torch.zeros(1, 2).int(), torch.zeros(1, 1, 2, 5)), check_trace=False)
    count, end = (ct.RangeDim(1, CONTEXT, default=1) for _ in range(2))
    cache = ct.TensorType(shape=recipe.keyCache.shape, dtype=np.float16)
    ct.convert(
        traced,
        inputs=[
            ct.TensorType("inputIds", (1, count), np.int32),
            ct.TensorType("causalMask", (1, 1, count, end), np.float16),
        ],
        outputs=[ct.TensorType("logits", dtype=np.float16)],
        states=[ct.StateType(cache, name) for name in ("keyCache", "valueCache")],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    ).save(path)
    return Package.open(converted("llama", context=CONTEXT)), Package.open(path)


def test_both_compute_the_same_through_the_same_interface(packages):
    sessions = [Simulator(package).start() for package in packages]
    for ids, earlier in ((range(40, 50), 0), ([7], 10)):
        ours, theirs = (one.predict(stateful.feed("apple", ids, earlier))["logits"] for one in sessions)
        np.testing.assert_allclose(ours, theirs, atol=0.05)
    for role in ("inputs", "outputs", "states"):
        ours, theirs = ({name: one.dtype for name, one in getattr(package, role).items()} for package in packages)
        assert ours == theirs


def test_each_op_that_only_one_has_is_accounted_for(packages):
    ours, theirs = (Counter(op.type for op in package.function().body.ops) for package in packages)
    for _, times, only_ours, only_theirs in DIFFERENCES:
        ours.subtract(only_ours.split() * times)
        theirs.subtract(only_theirs.split() * times)
    assert ours == theirs and min(ours.values()) >= 0


def test_the_layers_have_the_same_products_in_the_same_order(packages):
    def products(package):
        kinds = ("linear", "scaled_dot_product_attention", "silu", "rsqrt")
        ops = [op for op in package.function().body.ops if op.type in kinds]
        return [(op.type, *op.inputs, op.outputs[0].type.dtype, op.outputs[0].type.shape[-1]) for op in ops]

    ours, theirs = map(products, packages)
    # The recipe's first product gives the rotary angles.
    assert ours == theirs[1:] and len(ours) == 11 * LAYERS + 2


def test_the_states_are_written_and_attended_to_with_the_same_ops_and_operands(packages):
    """Our states have rank 4, with the layers along the heads' axis, so that heads of unequal sizes can share them."""

    def writes(package):
        ops = package.function().body.ops
        updates = [op.inputs["data"][0].producer for op in ops if op.type == "write_state"]
        return [(op.type, op.inputs["x"][0].producer.type, *op.inputs) for op in updates]

    def attention(package):
        return [list(op.inputs) for op in package.function().body.ops if op.type == "scaled_dot_product_attention"]

    ours, theirs = map(writes, packages)
    # Our first write is that of the flag.
    assert ours[1:] == theirs and len(theirs) == 8 and ours[0] == theirs[0]
    assert attention(packages[0]) == attention(packages[1]) != []
