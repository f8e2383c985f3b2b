"""Tiny models with towers pass the gate with one image and with two, and each kind of fault fails it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch

import convert_cli
from convert_cli.errors import InputError
from convert_cli.images import drawing, tokens
from convert_cli.images.tiling import Tiling
from convert_cli.package.bundle import Bundle
from convert_cli.parity import image_gate, image_saved
from convert_cli.runtime.images import ImageRunner
from convert_cli.settings import GateOptions
from convert_cli.tasks import image_encoder
from convert_cli.tasks.images import WithImages
from tests.images import models


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "qwen3_vl", "idefics3"])
@pytest.mark.sweep
def test_a_family_passes_with_one_image_and_with_two(checked, kind):
    (variant,) = checked(kind).report.variants
    assert variant.failures == ()
    assert {"image", "two images", "image in a later turn", "line 1", "Swift: chunks"} <= {
        p.name for p in variant.probes
    }
    reply = next(reply for reply in variant.replies if reply.probe == "line 1")
    assert reply.prompt == "[own.png] Well?"


def _failed(package, reference):
    return {failure.probe for failure in convert_cli.verify(package, reference=reference).variants[0].failures}


@pytest.fixture(scope="module")
def reference(checked, tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "saved.reference"
    assert convert_cli.verify(checked("idefics3").path, save_reference=path).verdict == "pass"
    return path


def test_a_saved_reference_brings_its_images(checked, reference):
    assert _failed(checked("idefics3").path, reference) == set()


def test_tiles_out_of_order_fail(checked, reference, monkeypatch):
    tiles = Tiling.tiles
    monkeypatch.setattr(Tiling, "tiles", lambda self: np.roll(tiles(self), 1, 0))
    assert _failed(checked("idefics3").path, reference) >= {"preparing images", "image encoder", "image", "two images"}


@pytest.mark.parametrize(
    "spoil",
    [lambda pixels: pixels[..., ::-1].copy(), lambda pixels: pixels + np.float16([-5, -10, -23])],
    ids=["swapped channels", "a mean of 0.5 in each channel"],
)
def test_swapped_channels_and_a_wrong_normalisation_fail(checked, reference, monkeypatch, spoil):
    package, feeds = checked("idefics3").path, image_encoder.feeds
    monkeypatch.setattr(image_encoder, "feeds", lambda tiling: ({"pixels": spoil(f["pixels"])} for f in feeds(tiling)))
    assert _failed(package, reference) == {"image encoder", "image", "two images", "image in a later turn"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"std": [127.5] * 3}, "gives std as"),
        ({"resample": "bicubic"}, "other tiles"),
        ({"tile_text": "<fake_token_around_image><row_{column}_col_{row}>{tokens}"}, "another text"),
        ({"longest_edge": 32}, "gives 12 tokens and the processor 16"),
    ],
)
def test_the_manifest_is_held_against_the_processor(checked, reference, tmp_path, change, reason):
    copy = shutil.copytree(checked("idefics3").path, tmp_path / "a.mlpackages")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["usage"]["images"] |= change
    (copy / "manifest.json").write_text(json.dumps(manifest))
    recipes = ImageRunner(copy, GateOptions()).recipe, Bundle.open(copy).metadata.settings.image_recipe
    assert reason in next(image_gate.misprepared(*recipes, image_saved.load(reference)))


def _failed_with(checked, kind, monkeypatch, owner, name, replacement):
    """The probes that fail when a sound package is called otherwise than it should be."""
    done = checked(kind)
    monkeypatch.setattr(owner, name, replacement)
    return {failure.probe for failure in convert_cli.verify(done.path).variants[0].failures}


def test_an_image_that_is_read_in_one_direction_fails(checked, monkeypatch):
    def halved(self, ids, cuts):
        return sorted({*cuts, *(at for at, token in enumerate(ids) if getattr(token, "row", 0) == 8)})

    assert "image" in _failed_with(checked, "gemma3", monkeypatch, WithImages, "_uncut", halved)


def test_positions_that_ignore_the_grid_fail(checked, monkeypatch):
    def in_a_row(ids):
        return np.tile(np.arange(len(ids), dtype=np.int32), (3, 1))

    assert "image" in _failed_with(checked, "qwen3_vl", monkeypatch, tokens, "grid_positions", in_a_row)


def test_the_encoder_too_is_planned_compressed_and_split(tmp_path):
    """The tower's stream passes fp16, and so does the decoder's wherever an image's features are in it."""

    def heated(model):
        model.model.vision_model.embeddings.patch_embedding.weight *= 1e5
        model.model.connector.modality_projection.proj.weight *= 4e3

    folder = models.save("idefics3", tmp_path / "model", heated)
    options = {"weights": "int8", "max_size": "100kB", "last_logits": True, "context": 128}
    done = convert_cli.convert(folder, output=tmp_path / "a.mlpackages", images=True, **options)
    decoder = Bundle.open(done.path)
    (encoder,) = decoder.companions.values()
    assert done.passed and len(decoder.packages) > 1 and encoder.path.suffix == ".mlpackages"
    assert decoder.metadata.stream_scale < 1 and encoder.metadata.stream_scale < 1
    assert any("vision_model" in name for name in encoder.metadata.weight_errors)
    assert any("with the same compressed weights" in note for note in done.report.notes)


def test_a_checkpoint_without_its_tower_is_refused(seeing, tmp_path):
    file = shutil.copytree(seeing("idefics3"), tmp_path / "model") / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({name: x for name, x in weights.items() if "text_" in name or "head" in name}, file)
    with pytest.raises(InputError, match="no weights of its vision tower"):
        convert_cli.convert(file.parent, output=tmp_path / "a.mlpackages", images=True)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {}, r"has no vision tower \(llama\)"),
        ("gemma3", {"length": 32}, "--images makes a stateful package"),
        ("gemma3", {"target": "ios17"}, "--images makes a stateful package"),
        ("gemma3", {"context": 16}, "An image takes up to 16 tokens, and the package would hold 16"),
        ("gemma3", {"image_tokens": 8}, "--image-tokens 8 is too few: an image takes 16"),
        ("gemma3", {"images": None, "image_tokens": 8}, "--image-tokens belongs to --images"),
    ],
)
def test_what_cannot_be_made_is_refused(seeing, tiny, tmp_path, kind, options, message):
    model = tiny(kind) if kind == "llama" else seeing(kind)
    with pytest.raises(InputError, match=message):
        convert_cli.convert(model, output=tmp_path / "a.mlpackages", **{"images": True} | options)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("preprocessor_config.json", {"do_pan_and_scan": True}, "sets do_pan_and_scan to True"),
        ("config.json", {"model_type": "llava"}, "The images of llava models cannot be converted"),
        ("config.json", {"image_token_index": 7}, "does not turn <soft> into the model's image token"),
    ],
)
def test_what_no_recipe_expresses_is_refused_by_name(seeing, tmp_path, file, change, message):
    path = shutil.copytree(seeing("gemma3"), tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        convert_cli.convert(path.parent, output=tmp_path / "a.mlpackages", images=True)


def test_a_package_for_text_refuses_prompts_with_images(tiny, tmp_path):
    (tmp_path / "a.png").write_bytes(drawing.sign("A", (40, 40), 0).content)
    (tmp_path / "p.jsonl").write_text(
        '{"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}'
    )
    with pytest.raises(InputError, match="line 1 shows an image, and the package takes none"):
        convert_cli.convert(tiny("llama"), output=tmp_path / "a.mlpackage", prompts=tmp_path / "p.jsonl", context=32)
