import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import convert_cli
from convert_cli.cli import generate as command
from convert_cli.jobs.generate import _Text, generate

PROMPT = "The ferry leaves"


def greedy(folder, count):
    ids = AutoTokenizer.from_pretrained(folder).encode(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()


def generated(package, **options):
    parts = []
    ending = generate(package, PROMPT, parts.append, **options)
    return "".join(parts), ending


@pytest.mark.parametrize(
    "options",
    [
        {"context": 24},
        {"length": 24},
        {"length": 24, "last_logits": True},
        {"context": 24, "static": True, "max_size": 200_000},
    ],
    ids=str,
)
def test_each_form_writes_transformers_text_up_to_the_end_of_its_context(options, tiny, converted):
    expected = AutoTokenizer.from_pretrained(tiny("mistral")).decode(greedy(tiny("mistral"), 24 + 1 - len(PROMPT)))
    assert generated(converted("mistral", **options)) == (expected, "context")


def test_it_stops_at_any_of_the_end_tokens(tiny, tmp_path):
    folder, tokens = shutil.copytree(tiny("mistral"), tmp_path / "model"), greedy(tiny("mistral"), 4)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, tokens[3]]}))
    package = convert_cli.convert(folder, output=tmp_path / "a.mlpackage", length=24, verify=False).path
    assert generated(package) == (
        AutoTokenizer.from_pretrained(folder).decode(tokens[: tokens.index(tokens[3])]),
        "end token",
    )


def test_the_command_says_why_it_stopped_and_samples_repeatably(converted, cli):
    package = converted("mistral", context=24)
    assert "end of the package's context" in cli("generate", package, PROMPT)[2]
    assert "--max-new-tokens" in cli("generate", package, PROMPT, "--max-new-tokens", 2)[2]
    texts = [cli("generate", package, PROMPT, "--temperature", 2, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_a_character_of_several_tokens_comes_out_whole(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("mistral"))
    ids = tokenizer.encode("a")
    text, parts = _Text(tokenizer, ids), []
    for token in tokenizer.encode("é触 b"):
        ids.append(token)
        parts.append(text.grown())
    assert parts == ["", "é", "", "", "触", " ", "b"]


def test_escape_sequences_from_a_model_stay_text(capsys):
    command._emit("a\x1b[2J\n\tb")
    assert capsys.readouterr().out == "a\\x1b[2J\n\tb"
