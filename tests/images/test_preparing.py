"""What happens to an image before any package runs, held against transformers' own processors."""

import base64
import io
import json
import random

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers.image_transforms import convert_to_rgb

from convert_cli.errors import InputError
from convert_cli.images import drawing, parts
from convert_cli.images.files import ImageFile
from convert_cli.images.tiling import Tiling
from convert_cli.parity import image_probes, image_saved, prompts
from convert_cli.source.model import Source
from convert_cli.source.processor import Processor

UPRIGHT = drawing.sign("Up", (60, 40), 0).decoded()


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def saved(image, kind="PNG", **options):
    return ImageFile.of(encoded(image, kind, **options), "a.img")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored_as"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_an_image_is_turned_as_its_exif_says(kind, orientation, stored_as):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = saved(
        UPRIGHT.transpose(Image.Transpose[stored_as]), kind, exif=exif, quality=100, subsampling=0, lossless=True
    )
    assert image.size == image.decoded().size == (60, 40)
    assert np.abs(np.asarray(image.decoded(), int) - np.asarray(UPRIGHT)).max() <= 4


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "1", "CMYK"])
def test_alpha_grey_and_palettes_become_what_the_processor_makes_of_them(mode):
    image = UPRIGHT.convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    file = saved(image, "JPEG" if mode == "CMYK" else "PNG", **{"transparency": 0} if mode == "P" else {})
    assert np.array_equal(file.decoded(), convert_to_rgb(Image.open(io.BytesIO(file.content)), return_numpy=True))


def test_sixteen_bits_of_grey_keep_their_shades():
    shades = np.arange(256).reshape(16, 16)
    assert np.array_equal(
        np.asarray(saved(Image.fromarray((shades * 257).astype(np.uint16))).decoded())[..., 1], shades
    )


def test_a_sideways_photo_of_48_megapixels(seeing):
    exif, photo = Image.Exif(), Image.new("L", (8064, 6048), 255)
    exif[ExifTags.Base.Orientation] = 6
    photo.paste(0, (0, 0, 4032, 6048))
    tiling = Tiling(saved(photo, "JPEG", exif=exif), Processor.of(Source.open(str(seeing("gemma4")))).recipe)
    tiles = tiling.tiles()
    assert tiling.grid == (9, 7)
    assert tiles[:7].max() < 3 and tiles[-7:].min() > 252


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a JPEG, PNG or WebP"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (encoded(UPRIGHT, "JPEG")[:-200], "damaged or cut short"),
        (encoded(UPRIGHT)[:-200], "damaged or cut short"),
        # The header of a JPEG of 8 by 8 pixels is changed to say 11,008 by 11,008.
        (encoded(Image.new("L", (8, 8)), "JPEG").replace(b"\x08\0\x08\0\x08", b"\x08\x2b\0\x2b\0"), "110 megapixels"),
    ],
    ids=["empty", "HEIC", "short JPEG", "short PNG", "large"],
)
def test_a_file_that_cannot_serve_is_refused_with_the_reason(content, message):
    with pytest.raises(InputError, match=message):
        ImageFile.of(content, "a.img").decoded()


def _processor_tiles(kind, result, tiling):
    """The processor's pixels in our layout. The two that take a grid lay their patches out in ways of their own."""
    (rows, columns), side, pixels = tiling.grid, tiling.recipe.tile_size, np.asarray(result["pixel_values"])
    if kind == "gemma4":
        patches = pixels[0, : rows * columns * 4].reshape(rows, 2, columns, 2, 4, 4, 3)
        return patches.transpose(0, 2, 1, 4, 3, 5, 6).reshape(-1, side, side, 3)
    if kind == "qwen3_vl":
        return pixels.reshape(-1, 2, 2, 3, 2, 4, 4)[..., 0, :, :].transpose(0, 1, 4, 2, 5, 3).reshape(-1, side, side, 3)
    return pixels.reshape(-1, 3, side, side).transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        *dict.fromkeys(["gemma3", "gemma4", "idefics3", "qwen3_vl"]).items(),
        ("gemma4", 200),
        ("idefics3", 4),
        ("qwen3_vl", 12),
    ],
)
def test_the_recipe_gives_the_processors_pixels_and_text_at_any_size(seeing, kind, limit):
    processor, chance = Processor.of(Source.open(str(seeing(kind)))).limited(limit), random.Random(0)
    recipe, sizes = processor.recipe, [(1, 1), (48, 48), (20, 28), (80, 9) if kind == "qwen3_vl" else (900, 3)]
    sizes += [(width := chance.randint(4, 200), chance.randint(width // 4, width * 3)) for _ in range(30)]
    for size in [*sizes, *(size[::-1] for size in sizes[:4])]:
        tiling = Tiling(saved(Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1]))), recipe)
        result = processor.run(recipe.marker, [tiling.image], return_text_replacement_offsets=True)
        assert tiling.text == result["text_replacement_offsets"][0][0]["replacement"], size
        assert tiling.tokens == result["input_ids"][0].count(recipe.placeholder_id) <= (limit or recipe.max_tokens)
        normalised = (tiling.tiles() - np.array(recipe.mean)) / recipe.std
        np.testing.assert_allclose(normalised, _processor_tiles(kind, result, tiling), atol=1e-5, err_msg=str(size))


def test_an_image_too_narrow_for_the_encoder_is_refused(seeing):
    recipe = Processor.of(Source.open(str(seeing("qwen3_vl")))).recipe
    with pytest.raises(InputError, match="too narrow: it needs 48 tiles, and the package takes 24"):
        Tiling(saved(Image.new("RGB", (1000, 10))), recipe).tiles()


def test_prompts_name_images_in_any_usual_way_from_their_own_folder(tmp_path):
    image, file = saved(UPRIGHT), tmp_path / "prompts.jsonl"
    (tmp_path / "a b.png").write_bytes(image.content)

    def read(*entries):
        chats = ([{"role": "user", "content": [entry, {"type": "text", "text": "What?"}]}] for entry in entries)
        file.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        return prompts.read(file)

    inline = "data:image/png;base64," + base64.b64encode(image.content).decode()
    ways = [{"type": "image", key: "a b.png"} for key in ("path", "image", "url")]
    found = read(*ways, {"type": "image_url", "image_url": {"url": inline}})
    assert [prompt.images for prompt in found] == [[image]] * 4
    assert found[0].text == "[a b.png] What?"
    (tmp_path / "a b.png").write_bytes(saved(UPRIGHT.rotate(180)).content)
    assert prompts.digest(read(ways[0])) != prompts.digest(found[:1])
    for entry, message in [
        ({"type": "video", "path": "a.mp4"}, "no package takes video"),
        ({"type": "image"}, "line 1, names no file"),
        ({"type": "image", "path": "gone.png"}, "gone.png cannot be read"),
        ({"type": "image", "url": "https://example.invalid/a.png"}, "nothing is downloaded"),
    ]:
        with pytest.raises(InputError, match=message):
            read(entry)


def test_a_pillow_image_is_taken_as_its_file_would_be():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = saved(UPRIGHT, "JPEG", exif=exif)
    assert np.array_equal(parts.opened(Image.open(io.BytesIO(file.content)), "it").decoded(), file.decoded())


@pytest.mark.parametrize("mode", ["I", "PA", "RGBX", "CMYK", "F"])
def test_a_pillow_image_of_a_mode_that_png_lacks(mode):
    assert parts.opened(Image.new(mode, (3, 2)), "it").decoded().size == (3, 2)


def test_odd_pngs_are_read_as_a_viewer_reads_them():
    grey = Image.fromarray(np.array([[0, 257]], np.uint16))
    assert np.asarray(saved(grey, transparency=0).decoded())[0, :, 0].tolist() == [255, 1]
    assert np.array_equal(saved(UPRIGHT, exif=b"not EXIF at all").decoded(), UPRIGHT)


def test_a_saved_reference_keeps_a_photos_pixels_and_not_its_metadata():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "PRIVATE"
    photo = saved(UPRIGHT, "JPEG", exif=exif, comment="PRIVATE", icc_profile=b"PRIVATE")
    results = image_saved.ImageResults({}, {photo: image_probes.Prepared("", 0, None)}, {}, {}, ())
    stored = image_saved.tensors(results)["images.file.0"].numpy().tobytes()
    assert b"PRIVATE" not in stored and not Image.open(io.BytesIO(stored)).info
    assert np.array_equal(ImageFile.of(stored, "").decoded(), photo.decoded())
