"""The docs' commands run, with a tiny model in each published one's place."""

import re
import shlex
from pathlib import Path

import pytest

from convert_cli import presets
from tests import tiny as checkpoints

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def small_presets(tmp_path, monkeypatch):
    tokenizer, folder = checkpoints.tokenizer(), tmp_path / "presets" / "gemma-4-E2B-it"
    checkpoints.save(checkpoints.build("llama", num_hidden_layers=1, max_position_embeddings=512), folder)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    for name in presets.shipped():
        folder.with_name(f"{name}.toml").write_text(f'model = "{folder.name}"\ndescription = ""\ncontext = 48')
    monkeypatch.setattr(presets, "_FOLDER", folder.parent)


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/gate.md"])
def test_commands(page, small_presets, cli):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("convert ")]
    assert lines
    for line in lines:
        status, output, errors = cli(*shlex.split(line, comments=True)[1:])
        assert status == 0, f"{line}\n{output}{errors}"


def test_python(small_presets, cli, capsys):
    (code,) = blocks("docs/commands.md", "python")
    exec(code, {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["pass", "fp16", "int8"]


def test_the_example_preset(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("docs/commands.md", "toml")[0])
    assert presets.resolve(tmp_path / "mine.toml", {}).gate.max_kl == 0.0005


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_links_and_commands_on_each_page(page):
    from convert_cli.cli.main import program

    for target in re.findall(r"\]\((?!http|#)([^)#]+)", (ROOT / page).read_text()):
        assert (ROOT / page).parent.joinpath(target).exists(), target
    for line in (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()):
        if line.startswith("convert "):
            _, command, rest = program.resolve_command(
                program.context_class(program), shlex.split(line, comments=True)[1:]
            )
            assert command.make_context("convert", rest).args == []
