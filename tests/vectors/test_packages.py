"""Embedding models, rerankers and classifiers from command to report, and the faults that the gate must fail."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import convert_cli
from convert_cli import InputError
from convert_cli.package import filenames, metadata_schema
from convert_cli.package.reader import Package
from convert_cli.report import files
from convert_cli.runtime.selection import open_runtime
from tests.parity.damage import Copy
from tests.vectors import models

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STORED = Path(__file__).parents[1] / "stored"


def gated(make, factory, **options):
    folder = factory.mktemp("vectors")
    conversion = convert_cli.convert(make(folder / "model"), output=folder / "a.mlpackage", **options)
    assert conversion.passed, conversion.report.variants[0].failures
    return conversion.path


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return gated(models.embedding_gemma, tmp_path_factory, context=64)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return gated(lambda folder: models.classifier(folder, num_labels=1), tmp_path_factory, length=96, static=True)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    labels = {"id2label": {0: "sad", 1: "glad", 2: "\x1b[31m"}, "hidden_dim": 64}
    return gated(lambda folder: models.classifier(folder, "distilbert", **labels), tmp_path_factory, target="ios16")


def test_minilm_matches_the_library_however_much_it_is_padded(tmp_path):
    path = convert_cli.convert(MINILM, output=tmp_path / "a.mlpackage", verify=False).path
    library, package = SentenceTransformer(MINILM), Package.open(path)
    assert package.inputs["inputIds"].choices == ((1, 32), (1, 64), (1, 128), (1, 256))
    ids, expected = library.tokenizer.encode("A cat sits."), library.encode("A cat sits.")
    session = open_runtime(package).start()
    for _, length in package.inputs["attentionMask"].choices:
        feed = {"inputIds": np.array([ids + [2023] * (length - len(ids))]), "attentionMask": np.zeros((1, length), int)}
        feed["attentionMask"][0, : len(ids)] = 1
        (actual,) = session.predict(feed)["embedding"].astype(float)
        assert actual @ expected / np.linalg.norm(actual) >= 0.9999
        assert np.linalg.norm(actual) == pytest.approx(1, abs=2e-3)


def test_embed_gives_the_librarys_vectors_and_never_cuts_in_silence(gemma, cli):
    library, texts = SentenceTransformer(str(gemma.with_name("model"))), ["Hi", "So long. " * 20]
    library.max_seq_length = 64
    status, output, errors = cli("embed", gemma, *texts)
    assert (status, output) == (2, "")
    assert "Text 2 has 182 tokens, and the package takes 64" in errors
    status, output, errors = cli("embed", gemma, *texts, "--truncate", "--prompt-name", "query")
    assert (status, errors) == (0, "Text 2 is cut to 64 tokens.\n")
    np.testing.assert_allclose(list(map(json.loads, output.splitlines())), library.encode_query(texts), atol=2e-3)
    np.testing.assert_allclose(convert_cli.embed(gemma, "Hi"), library.encode("Hi"), atol=2e-3)


def test_embed_gives_scores_and_labels(reranker, classifier, cli):
    expected = CrossEncoder(str(reranker.with_name("model"))).predict([("Why?", "So."), ("Why?", "Because of it.")])
    scores = convert_cli.embed(reranker, ["So.", "Because of it."], query="Why?")
    np.testing.assert_allclose(scores[:, 0], expected, atol=1e-3)
    status, output, _ = cli("embed", classifier, "Good")
    assert (status, list(json.loads(output)), "\x1b" in output) == (0, ["sad", "glad", "\x1b[31m"], False)
    assert sum(json.loads(output).values()) == pytest.approx(1)


def test_what_does_not_apply_is_refused(gemma, reranker, cli):
    for arguments, words in (
        (["embed", reranker, "a"], "takes a query and a document"),
        (["embed", gemma, "a", "--query", "b"], "one text at a time"),
        (["embed", gemma, "a", "--prompt-name", "qurey"], "Did you mean query?"),
        (["embed", gemma, "a" * 10**7], "has over"),
        (["embed", STORED / "format-1/whole.mlpackage", "a"], "convert generate"),
        (["embed", "tests/none", "a"], "does not exist"),
        (["generate", gemma, "a"], "convert embed"),
        (["verify", gemma, "--max-kl", "1"], "--max-kl does not apply"),
        (["verify", gemma, "--model", reranker.with_name("model")], "is for embedding"),
        ([gemma.with_name("model"), "--last-logits"], "for a language model"),
    ):
        status, _, errors = cli(*arguments)
        assert status == 2
        assert words in errors
    with pytest.raises(InputError, match="--images is for models that write text"):
        convert_cli.convert(gemma.with_name("model"), images=True)


def test_each_form_is_one_that_core_ml_takes(gemma, reranker, classifier, cli):
    assert {one.choices for one in Package.open(gemma).inputs.values()} == {((1, 32), (1, 64))}
    # Before iOS 18, two inputs cannot both be enumerated.
    assert {(one.shape, one.is_flexible) for one in Package.open(classifier).inputs.values()} == {((1, 130), False)}
    ops = {op.type for op in Package.open(reranker).function().body.ops}
    assert "conv" in ops
    assert not ops & {"scaled_dot_product_attention", "shape"}
    assert json.loads(Package.open(reranker).metadata["coreml-convert.usage"])["around_pair"] == [[1], [2], [2]]
    status, output, _ = cli("inspect", reranker)
    assert status == 0
    assert "logits: float16 [1, 1]" in output
    assert 'pipeline_tag: "text-ranking"' in filenames.card_of(reranker).read_text()


def test_the_users_pairs_are_probes_and_reach_every_form_of_report(reranker, tmp_path):
    (tmp_path / "a.txt").write_text("Why?\tSo.\nWhy?\tBecause.\n")
    (tmp_path / "a.jsonl").write_text('{"query": "Why?", "document": "So."}\n{"query": "Why?", "document": "Because."}')
    reports = [tmp_path / f"a.{form}" for form in ("json", "md", "xml")]
    report = convert_cli.verify(reranker, prompts=tmp_path / "a.jsonl", reports=reports)
    assert [(one.name, one.text) for one in report.variants[0].probes[-2:]] == [
        ("line 1", "Why? | So."),
        ("line 2", "Why? | Because."),
    ]
    assert files.load(reports[0]) == report == convert_cli.verify(reranker, prompts=tmp_path / "a.txt")
    assert all("order" in path.read_text() and "KL" not in path.read_text() for path in reports)
    (tmp_path / "a.txt").write_text("Why?\t" + "a" * 100)
    with pytest.raises(InputError, match="line 1 has 107 tokens"):
        convert_cli.verify(reranker, prompts=tmp_path / "a.txt")


def test_a_saved_reference_gives_the_same_result_and_names_a_damaged_layer(gemma, reranker, tmp_path):
    live = convert_cli.verify(gemma, save_reference=tmp_path / "saved")
    assert convert_cli.verify(gemma, reference=tmp_path / "saved").variants == live.variants
    copy = Copy(gemma, tmp_path)
    copy.scale("layers.1.mlp.down_proj", 1.2, share=0.5)
    (variant,) = convert_cli.verify(copy.save(), reference=tmp_path / "saved").variants
    assert (variant.verdict, variant.first_diverging_layer) == ("fail", 1)
    with pytest.raises(InputError, match="is for a package with --context 64 for embedding"):
        convert_cli.verify(reranker, reference=tmp_path / "saved")


def attending_to_padding(copy):
    (op,) = copy.ops("scaled_dot_product_attention", "layers.1")
    del op.inputs["attn_mask"]


def not_normalised(copy):
    op = copy.ops("real_div", "after_pooling")[-1]
    copy.set(op, "y", np.float16(1))


def with_labels_swapped(copy):
    entries = copy.spec.description.metadata.userDefined
    entries[metadata_schema.RECORD_KEY] = entries[metadata_schema.RECORD_KEY].replace('"sad","glad"', '"glad","sad"')


def without_token_types(copy):
    (op,) = copy.ops("equal")
    copy.set(op, "y", np.int32(-1))


@pytest.mark.parametrize(
    ("package", "damage", "reasons"),
    [
        ("gemma", attending_to_padding, ["cosine", "neighbour order"]),
        ("gemma", not_normalised, ["norm error"]),
        ("gemma", lambda copy: copy.scale("after_pooling.1.linear", 1.1, share=0.5), ["cosine"]),
        ("gemma", lambda copy: copy.scale("layers.0.mlp.up_proj", 60_000), ["NaN"]),
        ("reranker", without_token_types, ["drift", "order"]),
        ("classifier", lambda copy: copy.scale("pre_classifier", -1), ["drift", "labels"]),
        ("classifier", with_labels_swapped, ["labels ['glad', 'sad'"]),
    ],
)
def test_the_gate_fails_a_fault(package, damage, reasons, request, tmp_path):
    original = request.getfixturevalue(package)
    damage(copy := Copy(original, tmp_path))
    (variant,) = convert_cli.verify(copy.save(), model=original.with_name("model")).variants
    assert variant.verdict == "fail"
    assert all(any(reason in failure.reason for failure in variant.failures) for reason in reasons), variant.failures


def test_the_gate_fails_a_package_that_pools_otherwise_than_its_model(gemma, tmp_path):
    model = shutil.copytree(gemma.with_name("model"), tmp_path / "model")
    (model / "1_Pooling/config.json").write_text('{"pooling_mode": "weightedmean"}')
    assert convert_cli.verify(gemma, model=model).verdict == "fail"


def test_the_gate_fails_a_model_whose_own_code_lets_padding_in(tmp_path):
    model = models.classifier(tmp_path / "model", "convbert", embedding_size=64, num_hidden_layers=2, num_labels=3)
    made = convert_cli.convert(model, output=tmp_path / "a.mlpackage", length=32, precision="fp32")
    assert not made.passed
    assert "Only padded texts fail" in made.report.variants[0].advice[0]


def test_the_gate_reads_the_usage_in_a_folders_manifest(gemma, tmp_path):
    model, folder = gemma.with_name("model"), tmp_path / "a.mlpackages"
    assert convert_cli.convert(model, output=folder, context=64, max_size="200kB").passed
    content = json.loads((folder / "manifest.json").read_text())
    del content["usage"]["prompts"]
    (folder / "manifest.json").write_text(json.dumps(content))
    (failure,) = convert_cli.verify(folder).variants[0].failures
    assert failure.reason.startswith("the manifest has prompts {}")


def test_a_compressed_package_is_held_to_its_loss_and_to_its_own_weights(tmp_path):
    model = models.embedding(tmp_path / "model", after=[models.modules.Dense(64, 64)])
    report = convert_cli.compare(model, variants="fp32,int8", length=48, output=tmp_path / "out", min_cosine=0.9999999)
    exact, lossy = report.variants
    assert (report.smallest_passing, lossy.is_compressed) == ("fp32", True)
    assert 0.999 < lossy.figures["cosine"] < exact.figures["cosine"]
    assert all(failure.reason.startswith("from compression, cosine") for failure in lossy.failures)
    assert "`--min-cosine`" in lossy.advice[-1]
    # This fault is far smaller than the loss that is allowed.
    copy = Copy(tmp_path / "out" / lossy.package, tmp_path)
    copy.scale("after_pooling.0.linear", 1.1, share=0.5)
    (variant,) = convert_cli.verify(copy.save(), model=model, min_cosine=0.5).variants
    assert "with the same compressed weights" in variant.failures[0].reason
