import functools
import json

import pytest

import convert_cli


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing("gemma3")` is the folder of a tiny model with a tower. Tests share it, so copy it before changing it."""
    from tests.images import models

    return functools.cache(lambda kind: models.save(kind, tmp_path_factory.mktemp("model") / kind))


@pytest.fixture(scope="session")
def checked(seeing, tmp_path_factory):
    """`checked("gemma3")` is its conversion, whose gate also had a chat with an image of the user's."""
    from convert_cli.images import drawing

    folder = tmp_path_factory.mktemp("images")
    (folder / "own.png").write_bytes(drawing.sign("Own", (70, 50), 7).content)
    question = {"role": "user", "content": [{"type": "image", "path": "own.png"}, {"type": "text", "text": "Well?"}]}
    (folder / "own.jsonl").write_text(json.dumps({"messages": [question]}))

    @functools.cache
    def conversion(kind):
        options = {"images": True, "context": 192 if kind == "gemma4" else 128, "prompts": folder / "own.jsonl"}
        return convert_cli.convert(seeing(kind), output=folder / f"{kind}.mlpackages", **options)

    return conversion
