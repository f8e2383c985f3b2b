"""`convert generate --image`, against transformers' own generation."""

import io
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

import convert_cli
from convert_cli.errors import InputError
from convert_cli.images import drawing
from convert_cli.runtime.images import ImageRunner
from convert_cli.source.model import Source
from convert_cli.source.processor import Processor
from convert_cli.tasks import cached

WIDE, TALL = drawing.sign("Wide", (90, 50), 5), drawing.sign("Tall", (50, 70), 6)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "qwen3_vl", "idefics3"])
def test_the_reply_to_two_images_is_pytorchs(checked, seeing, kind, monkeypatch):
    package, stock = checked(kind).path, Processor.of(Source.open(str(seeing(kind)))).stock
    content = [*({"type": "image", "image": one.decoded()} for one in (WIDE, TALL)), {"type": "text", "text": "So?"}]
    chat = [{"role": "user", "content": content}]
    inputs = stock.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        written = AutoModelForImageTextToText.from_pretrained(seeing(kind)).generate(**inputs, max_new_tokens=4)
    # Chunks of this size would end inside both images.
    monkeypatch.setattr(cached, "_CHUNK", 11)
    reply = convert_cli.generate(package, "So?", images=[WIDE.content, TALL.decoded()], max_new_tokens=4)
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    assert list(reply.tokens) == [token for token in written[0, reply.prompt_tokens :].tolist() if token != 2]


def test_a_later_turn_encodes_no_image_again_and_another_image_is_not_taken_for_it(checked, cli, tmp_path, monkeypatch):
    package, encoded, features = checked("gemma3").path, [], ImageRunner._features
    monkeypatch.setattr(
        ImageRunner, "_features", lambda self, tiling: encoded.append(tiling.image) or features(self, tiling)
    )
    for name, image in (("wide.png", WIDE), ("tall one.png", TALL)):
        (tmp_path / name).write_bytes(image.content)
    monkeypatch.setattr("sys.stdin", io.StringIO("So?\nAnd?\n/new\n/image tall\\ one.png\nSo?\n"))
    status, out, _ = cli("generate", package, "--image", "wide.png", "--max-new-tokens", "4")
    assert (status, encoded) == (0, [WIDE, TALL])
    first, last = (
        cli("generate", package, "So?", "--image", name, "--max-new-tokens", "4")[1]
        for name in ("wide.png", "tall one.png")
    )
    assert first != last and out.startswith(first) and out.endswith(last)


def test_messages_name_images_from_their_own_folder(checked, tmp_path):
    (tmp_path / "a.png").write_bytes(WIDE.content)
    content = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "So?"}]
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": content}]))
    package = checked("gemma3").path
    given = convert_cli.generate(package, messages=tmp_path / "chat.json", max_new_tokens=2)
    assert given == convert_cli.generate(package, "So?", images=tmp_path / "a.png", max_new_tokens=2)


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        ("Is <boi> one?", 1, "has <boi> in its text"),
        ("Is <soft> one?", 1, "17 tokens that stand for images, and its images need 16"),
        ("So?", 20, "tokens with its images, and the package holds"),
    ],
)
def test_a_prompt_that_cannot_be_fed_is_refused(checked, prompt, count, message):
    with pytest.raises(InputError, match=message):
        convert_cli.generate(checked("gemma3").path, prompt, images=[WIDE] * count)


def test_a_package_for_text_refuses_an_image():
    package = Path(__file__).parents[1] / "stored" / "format-1" / "whole.mlpackage"
    with pytest.raises(InputError, match="takes no images"):
        convert_cli.generate(package, "So?", images=WIDE)
