"""What we read from a model's files computes what sentence-transformers does. Nothing is converted here."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from convert_cli import InputError, tasks
from convert_cli.settings import Settings
from convert_cli.source.model import Source
from convert_cli.tasks.tokenising import Text, TextEncoder
from tests.vectors import models
from tests.vectors.models import modules

TEXTS = ["Hello <eos> ΟΔΟΣ", "", "Too long. " * 2000]


def opened(folder, **settings):
    source = Source.open(str(folder))
    return source, tasks.for_model(source, Settings(**settings))


def ours(folder, texts=TEXTS, query=None, prompt_name=None):
    """Padded with a token that means something, and cut as the library cuts."""
    source, task = opened(folder)
    usage, model = task.usage_of(source), task.load(source)
    encoder = TextEncoder(source.tokenizer, usage, None)
    encoded = [encoder.encode(Text(text, query, prompt_name), "", task.size, cuts=True) for text in texts]
    rows = [task.compute(model, *map(torch.from_numpy, task.feed(one, task.size, 77).values())) for one in encoded]
    return task.results(torch.cat(rows), usage).numpy()


def assert_embeds_alike(folder, prompt_name=None):
    expected = SentenceTransformer(str(folder)).encode(TEXTS, prompt_name=prompt_name)
    np.testing.assert_allclose(ours(folder, prompt_name=prompt_name), expected, atol=2e-5)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    after = [modules.Dense(64, 32), modules.Normalize()]
    return models.embedding(tmp_path_factory.mktemp("saved"), after=after, prompts={"query": "Find: "})


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_and_module(include_prompt, tmp_path):
    pooling = {"pooling_mode": modules.Pooling.POOLING_MODES[::-1], "include_prompt": include_prompt}
    after = [
        modules.Dense(384, 32, use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(32),
        modules.Dense(32, 32, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": "Find: ", "other": "A"}, "default_prompt_name": "other"}
    folder = models.embedding(tmp_path, pooling, after, truncate_dim=20, **prompts)
    assert_embeds_alike(folder)
    assert_embeds_alike(folder, "query")


def test_the_oldest_layout(model):
    """The transformer in a folder of its own and without its pooler, flags for the pooling, and pickled weights."""
    (model / "config_sentence_transformers.json").unlink()
    (model / "sentence_bert_config.json").unlink()
    shutil.rmtree(model / "3_Normalize")
    listed = json.loads((model / "modules.json").read_text())
    listed = [one | {"type": f"sentence_transformers.models.{one['type'].split('.')[-1]}"} for one in listed]
    (inner := model / "0_Transformer").mkdir()
    for file in [file for file in model.iterdir() if file.is_file()]:
        file.rename(inner / file.name)
    (model / "modules.json").write_text(json.dumps([listed[0] | {"path": inner.name}, *listed[1:]]))
    (inner / "sentence_distilbert_config.json").write_text('{"max_seq_length": 40, "do_lower_case": true}')
    weights = safetensors.torch.load_file(inner / "model.safetensors")
    safetensors.torch.save_file({k: v for k, v in weights.items() if "pooler" not in k}, inner / "model.safetensors")
    (model / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 64, "pooling_mode_max_tokens": true}')
    torch.save(safetensors.torch.load_file(model / "2_Dense/model.safetensors"), model / "2_Dense/pytorch_model.bin")
    (model / "2_Dense/model.safetensors").unlink()
    assert_embeds_alike(model)
    assert opened(model)[1].lengths == (32, 40)


@pytest.mark.parametrize(
    ("kind", "mode", "changes"), [("qwen3", "lasttoken", {}), ("t5", "mean", {"num_layers": 1, "d_kv": 8, "d_ff": 8})]
)
def test_decoders_and_encoders_of_encoder_decoders(kind, mode, changes, tmp_path):
    assert_embeds_alike(models.embedding(tmp_path, {"pooling_mode": mode}, (), kind, changes, {"max_seq_length": 50}))


def test_a_model_that_was_saved_with_a_chat_template(model):
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    edit(model / "sentence_bert_config.json", modality_config={"text": text, "message": text | {"format": "flat"}})
    expected = SentenceTransformer(str(model)).encode(TEXTS[:2], prompt_name="query")
    np.testing.assert_allclose(ours(model, TEXTS[:2], prompt_name="query"), expected, atol=2e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: models.classifier(folder, num_labels=1),
        lambda folder: models.classifier(folder, "mobilebert", num_labels=1),
        lambda folder: models.classifier(folder, "qwen3", num_labels=1, pad_token_id=2),
        lambda folder: models.classifier(folder, "gpt2", num_labels=1, pad_token_id=None),
        lambda folder: models.classifier(folder, num_labels=1, sbert_ce_default_activation_function="torch.nn.Tanh"),
        lambda folder: models.classifier(folder, num_labels=1, sentence_transformers={"activation_fn": "torch.nn.ELU"}),
        models.language_model_reranker,
    ],
)
def test_rerankers(make, tmp_path):
    folder = make(tmp_path)
    texts = TEXTS[:2] if make is models.language_model_reranker else TEXTS
    assert opened(folder)[1].name == "reranker"
    expected = CrossEncoder(str(folder)).predict([("Why?", text) for text in texts], batch_size=1)
    np.testing.assert_allclose(ours(folder, texts, "Why?")[:, 0], expected, atol=2e-5)


@pytest.mark.parametrize(("count", "problem"), [(3, None), (3, "multi_label_classification"), (1, "regression")])
def test_classifiers_score_as_the_pipeline_does(count, problem, tmp_path):
    folder = models.classifier(tmp_path, num_labels=count, problem_type=problem)
    assert opened(folder)[1].name == "classifier"
    found = transformers.pipeline("text-classification", str(folder), top_k=None)([{"text": "A", "text_pair": "b c"}])
    expected = [one["score"] for one in sorted(found[0], key=lambda one: one["label"])]
    np.testing.assert_allclose(ours(folder, ["b c"], "A")[0], expected, atol=2e-5)


def test_a_separator_in_a_text_is_refused_where_it_would_change_the_token_types(tmp_path):
    with pytest.raises(InputError, match="holds the token <eos>"):
        ours(models.classifier(tmp_path), ["one <eos> two"])


def test_robertas_first_positions_are_not_for_text(tmp_path):
    folder = models.classifier(tmp_path, "roberta", pad_token_id=1)
    assert opened(folder)[1].lengths == (32, 64, 128)
    with pytest.raises(InputError, match="past the model's 128 positions"):
        opened(folder, length=129)


def with_module(kind, at=None, path="9"):
    def change(model):
        listed = json.loads((model / "modules.json").read_text())
        listed.insert(len(listed) if at is None else at, {"type": kind, "path": path})
        (model / "modules.json").write_text(json.dumps(listed))

    return change


def setting(file, **changes):
    return lambda model: edit(model / file, **changes)


REFUSED = {
    "begins with StaticEmbedding": with_module("sentence_transformers.models.StaticEmbedding", 0),
    "Normalize, Router": with_module("sentence_transformers.models.Router"),
    "Transformer, Dense, Pooling": with_module("sentence_transformers.models.Dense", 1),
    "custom_st.Dense": with_module("custom_st.Dense"),
    "not inside the model": with_module("sentence_transformers.models.Dense", path="../other"),
    "SparseEncoder": setting("config_sentence_transformers.json", model_type="SparseEncoder"),
    "'gone', is not among its prompts": setting("config_sentence_transformers.json", default_prompt_name="gone"),
    "fill-mask": setting("sentence_bert_config.json", transformer_task="fill-mask"),
    "config_args.num_hidden_layers": setting("sentence_bert_config.json", config_args={"num_hidden_layers": 0}),
    "processing_kwargs.text": setting("sentence_bert_config.json", processing_kwargs={"text": {"padding": True}}),
    "'image'": setting("sentence_bert_config.json", modality_config={"image": {}}),
    "'median'": setting("1_Pooling/config.json", pooling_mode="median"),
    "token_embeddings": setting("2_Dense/config.json", module_input_name="token_embeddings"),
    "activation os.system": setting("2_Dense/config.json", activation_function="os.system"),
    r"lacks the weight linear.weight of shape \[8, 64\]": setting("2_Dense/config.json", out_features=8),
    "trust-remote-code": setting("config.json", auto_map={"AutoModel": "own.Model"}),
    "1_Pooling has no config.json": lambda model: shutil.rmtree(model / "1_Pooling"),
    "modules.json is not valid JSON": lambda model: (model / "modules.json").write_text("["),
    "no modules.json to say how": lambda model: (model / "modules.json").unlink(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_done_is_refused_by_name(cause, model):
    REFUSED[cause](model)
    with pytest.raises(InputError, match=cause):
        ours(model)


def test_a_masked_language_model_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match=r"masked language model.*how its tokens are pooled"):
        opened(models.backbone(tmp_path, auto=transformers.AutoModelForMaskedLM))


def test_the_saved_tokenizer_cuts_no_text(model, tmp_path):
    import tokenizers

    cutting = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    cutting.enable_truncation(8)
    cutting.save(str(model / "tokenizer.json"))
    opened(model)[0].save_tokenizer(tmp_path / "saved")
    assert len(tokenizers.Tokenizer.from_file(str(tmp_path / "saved/tokenizer.json")).encode("a" * 20)) == 22
