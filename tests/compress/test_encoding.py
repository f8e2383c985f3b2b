"""One tensor: its op is what coremltools would write, and its values are better than coremltools would choose."""

import dataclasses
from types import SimpleNamespace

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.backend.mil import helper
from coremltools.converters.mil.backend.mil.load import MILProtoExporter
from coremltools.converters.mil.mil import types
from coremltools.models.neural_network.quantization_utils import _get_kmeans_lookup_table_and_weight
from coremltools.optimize import _utils as optimize
from coremltools.optimize.coreml._quantization_passes import linear_quantize_weights as quantize
from coremltools.proto import MIL_pb2

from convert_cli.assemble.blob_writer import BlobWriter
from convert_cli.assemble.compressed_weights import CompressedWeight
from convert_cli.compress import encoding
from convert_cli.compress import usage as usages
from convert_cli.compress.compressed_tensor import CompressedTensor
from convert_cli.compress.storage import Layout
from convert_cli.compress.usage import Tally, Usage
from convert_cli.errors import ConversionError, InputError

KINDS = [(name, ios) for name in ("int8", "int4", "lut6", "lut4") for ios in (16, 18) if (name, ios) != ("int4", 16)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def usage_of(inputs, gradient):
    tally = Tally(torch.zeros(gradient.shape[1]))
    tally.add_product(inputs, gradient)
    return Usage.read(tally.stored(len(inputs)))


@pytest.fixture
def encode(tmp_path):
    def trial(weight, name, ios=18, dtype=torch.float16, usage=None, block=32):
        layout, encoder = (
            Layout(name, tuple(weight.shape), ios, dtype, block),
            encoding.Encoder("w", weight, lambda _: usage),
        )
        files = {operand: tmp_path / f"{name}.{operand}" for operand in layout.operands}
        packed = CompressedTensor(layout, encoder.encode(layout, files, lambda count: None), files)
        return SimpleNamespace(packed=packed, error=packed.error, estimate=lambda: encoder.estimates([layout])[1][0])

    return trial


def their_op(packed):
    """The same arrays in an op that coremltools builds and checks."""
    layout, arrays = packed.layout, {name: packed.array(name) for name in packed.files}
    if layout.is_palette and layout.has_blocks:
        indices = arrays["codes"].astype(types.nptype_from_builtin(types.string_to_builtin(f"uint{layout.bits}")))
        build, inputs = mb.constexpr_lut_to_dense, {"indices": indices, "lut": arrays["palettes"]}
    elif layout.is_palette:
        old = optimize.pack_elements_into_bits(arrays["codes"], layout.bits)
        build = mb.constexpr_lut_to_dense
        inputs = {"indices": old, "lut": arrays["palettes"], "shape": np.array(layout.shape, np.uint32)}
    elif layout.has_blocks:
        integers = types.nptype_from_builtin(types.string_to_builtin(layout.format))
        build = mb.constexpr_blockwise_shift_scale
        inputs = {"data": arrays["codes"].astype(integers), "scale": arrays["scales"]}
        inputs |= {"offset": arrays["offsets"].astype(integers)} if "offsets" in arrays else {}
    else:
        build = mb.constexpr_affine_dequantize
        inputs = {"quantized_data": arrays["codes"], "zero_point": np.int8(0), "scale": arrays["scales"]}
        inputs["axis"] = len(layout.shape) - 2
    target = getattr(ct.target, f"iOS{layout.ios}")
    program = mb.program([mb.TensorSpec((1,))], opset_version=target)(lambda x: build(**inputs, name="w"))
    return program, program.functions["main"].outputs[0].op


def decoded(packed):
    return torch.from_numpy(their_op(packed)[1].materialized_val_inference().astype(np.float32))


def const(shape, dtype=torch.float16):
    op = MIL_pb2.Operation(type="const", attributes={"name": helper.create_scalar_value("w")})
    stored = MIL_pb2.FLOAT16 if dtype == torch.float16 else MIL_pb2.FLOAT32
    op.outputs.add(name="w", type=helper.create_valuetype_tensor(shape, stored))
    return op


@pytest.mark.parametrize(("name", "ios"), KINDS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((48, 96), torch.float16), ((67, 67), torch.float32), ((3, 18, 64), torch.float16), ((3, 96), torch.float16)],
    ids=["plain", "prime", "experts", "few rows"],
)
def test_the_op_and_its_blobs_are_those_of_coremltools(name, ios, shape, dtype, encode, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_PLAIN_ELEMENTS", 1000)
    weight = normal(*shape)
    packed, ours = encode(weight, name, ios, dtype).packed, const(shape, dtype)
    with BlobWriter(tmp_path / "ours.bin") as blobs:
        CompressedWeight(packed).emit(ours, blobs, ios)
    program, op = their_op(packed)
    exporter = MILProtoExporter(program, str(tmp_path), int(getattr(ct.target, f"iOS{ios}")))
    assert ours == exporter.translate_constexpr(op)
    exporter.blob_writers.clear()
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "weight.bin").read_bytes()
    assert packed.bytes == sum(file.stat().st_size for file in packed.files.values())
    assert packed.error == pytest.approx(float((decoded(packed) - weight).norm() / weight.norm()), rel=1e-4)
    assert packed.error < 2 * 2.0**-packed.layout.bits * 1.3


def test_blobs_are_written_once_for_each_file(encode, tmp_path):
    packed, ops = encode(normal(32, 64), "int4").packed, [const((32, 64)) for _ in range(3)]
    weight = CompressedWeight(packed)
    for file, users in (("twice", ops[:2]), ("once", ops[2:])):
        with BlobWriter(tmp_path / file) as blobs:
            for op in users:
                weight.emit(op, blobs, 18)
    assert ops[0] == ops[1] == ops[2]
    assert (tmp_path / "twice").read_bytes() == (tmp_path / "once").read_bytes()
    with BlobWriter(tmp_path / "other") as blobs, pytest.raises(ConversionError, match=r"compressed as \[32, 64\]"):
        CompressedWeight(packed).emit(const((64, 32)), blobs, 18)


def test_searched_scales_beat_the_range_of_each_block(encode):
    weight = normal(64, 256)
    theirs = quantize.decompress(quantize.blockwise_compress(weight.numpy(), 4, "LINEAR", True, [1, 32]))
    assert encode(weight, "int4").error < 0.96 * np.linalg.norm(theirs - weight.numpy()) / weight.norm()


@pytest.mark.parametrize("bits", [4, 6])
def test_palettes_come_close_to_the_exact_k_means_despite_outliers(bits, encode):
    weight = normal(16, 512)
    weight[0, :3] = torch.tensor([40.0, -25.0, 12.0])
    palette, codes = _get_kmeans_lookup_table_and_weight(bits, weight.numpy(), force_kmeans1d=True)
    least = np.linalg.norm(palette[codes] - weight.flatten().numpy()) / weight.norm()
    assert encode(weight, f"lut{bits}").error < 1.1 * least


def loss(trial, weight, inputs, gradient):
    return float(((inputs @ (decoded(trial.packed) - weight).T) * gradient).sum(1).square().mean() / 2)


@pytest.mark.parametrize(
    ("name", "ios", "block"), [(*kind, 32) for kind in KINDS] + [("int4", 18, 16), ("int4", 18, 64)]
)
def test_calibration_halves_the_error_on_inputs_it_has_not_seen(name, ios, block, encode, monkeypatch):
    monkeypatch.setattr(encoding, "_GPTQ_ELEMENTS", 16 * 320)
    inputs = normal(1500, 24, seed=1) @ normal(24, 320, seed=2) + normal(1500, 320, seed=3)
    weight, gradient = normal(32, 320), normal(1500, 32, seed=4)
    plain = loss(encode(weight, name, ios, block=block), weight, inputs[1000:], gradient[1000:])
    trial = encode(weight, name, ios, usage=usage_of(inputs[:1000], gradient[:1000]), block=block)
    calibrated = loss(trial, weight, inputs[1000:], gradient[1000:])
    assert calibrated < plain / 2
    # The estimate includes the damping, which is large beside these inputs' small directions.
    assert 1 < trial.estimate() / calibrated < 4


@pytest.mark.parametrize("name", ["int4", "lut4", "int8"])
def test_rows_make_up_for_each_other_where_their_gradients_are_related(name, encode, monkeypatch):
    monkeypatch.setattr(encoding, "_GPTQ_ROWS", 128)
    weight, inputs = normal(192, 96), normal(1000, 96, seed=1)
    gradient = normal(1000, 6, seed=2) @ normal(6, 192, seed=3)
    usage = usage_of(inputs[:500], gradient[:500])
    both, columns_only = (
        loss(encode(weight, name, usage=one), weight, inputs[500:], gradient[500:])
        for one in (usage, dataclasses.replace(usage, row_blocks=None))
    )
    assert both < columns_only / 2


def test_one_huge_token_does_not_drown_the_others(encode):
    inputs, gradient, weight = (
        normal(1500, 24, seed=1) @ normal(24, 320, seed=2),
        normal(1500, 32, seed=4),
        normal(32, 320),
    )
    with_sink = torch.cat([1000 * normal(1, 320, seed=5), inputs[1:1000]])
    first, second = (
        loss(encode(weight, "int4", usage=usage_of(seen, gradient[:1000])), weight, inputs[1000:], gradient[1000:])
        for seen in (inputs[:1000], with_sink)
    )
    plain = loss(encode(weight, "int4"), weight, inputs[1000:], gradient[1000:])
    assert first < second < plain / 2


def on_grid(scales):
    """Signed scales, as in llama.cpp's Q4_0. Some blocks use little of their grid, and one is empty."""
    steps = (normal(32, 4, 32) * torch.tensor([4.0, 3.0, 1.0, 0.4])[:, None]).round().clamp(-8, 7)
    steps[5, 1] = 0
    return (steps * scales).view(32, 128)


@pytest.mark.parametrize("blocks", [1, 4], ids=["a scale per row", "a scale per block"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_weights_on_a_grid_are_kept_exactly(blocks, is_calibrated, encode):
    weight = on_grid((normal(32, blocks, 1, seed=1) / 50).half().float())
    usage = usage_of(normal(200, 128), normal(200, 32)) if is_calibrated else None
    assert torch.equal(decoded(encode(weight, "int4", usage=usage).packed), weight.half().float())


def test_a_grid_survives_being_stored_in_bf16(encode):
    weight = on_grid((normal(32, 4, 1, seed=1) / 50).half().float()).bfloat16().float()
    assert torch.allclose(decoded(encode(weight, "int4").packed), weight, rtol=2**-7, atol=0)


def test_weights_that_fit_a_palette_are_kept_exactly(encode):
    entries = torch.cat([normal(12), 1 + torch.arange(3) / 1024]).half().float()
    weight = entries[torch.arange(32 * 64) % 15].view(32, 64)
    assert torch.equal(decoded(encode(weight, "lut4").packed), weight)


@pytest.mark.parametrize(("name", "ios"), KINDS)
def test_empty_rows_idle_inputs_and_tiny_weights_come_through(name, ios, encode):
    weight, inputs = normal(48, 64) * 2e-5, normal(100, 64)
    weight[:16], inputs[:, :9] = 0, 0
    usage = usage_of(inputs, torch.eye(48)[20].expand(100, 48))
    packed = encode(weight, name, ios, usage=usage).packed
    assert packed.error < (0.35 if packed.layout.bits == 4 else 0.1)
    assert "scales" not in packed.files or (packed.array("scales") > 0).all()
    assert (
        encode(torch.zeros(48, 64), name, ios, usage=dataclasses.replace(usage, moments=[torch.zeros(64, 64)])).error
        == 0
    )


@pytest.mark.parametrize(
    ("value", "error", "message"), [(torch.nan, InputError, "holds nan"), (-7e4, ConversionError, "--precision fp32")]
)
def test_a_weight_that_fp16_cannot_hold_is_refused(value, error, message, encode):
    weight = normal(32, 64)
    weight[31, 5] = value
    with pytest.raises(error, match=message):
        encode(weight, "int8")


@pytest.mark.parametrize("tokens", [600, 24], ids=["from a second moment", "from a few samples"])
def test_a_wide_matrix_feeds_its_errors_back_within_sets_of_columns(tokens, encode, monkeypatch):
    monkeypatch.setattr(usages, "WIDEST_MOMENT", 128)
    inputs, gradient, weight = normal(tokens, 12) @ normal(12, 352, seed=1), normal(tokens, 48, seed=2), normal(48, 352)
    usage = usage_of(inputs, gradient)
    assert [len(moment) for moment in usage.moments] == [128, 128, 96]
    ours, plain = (loss(encode(weight, "int4", usage=one), weight, inputs, gradient) for one in (usage, None))
    assert ours < plain / 2
