"""Whole models: the text, the measured losses, and what the budget makes of them."""

import collections
import functools
import itertools
import pickle
import shutil

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from convert_cli import tasks
from convert_cli.compress import (
    cache,
    calibration,
    calibration_prompts,
    encoding,
    inventory,
    pipeline,
    rotation,
    sensitivity,
    text,
)
from convert_cli.compress.calibration_prompts import DOCUMENTS, REQUESTS
from convert_cli.compress.derivation import derivation
from convert_cli.compress.options import Compression
from convert_cli.compress.pipeline import compress
from convert_cli.errors import InputError
from convert_cli.export import pipeline as exporting
from convert_cli.parity.passages import PASSAGES
from convert_cli.progress import silent
from convert_cli.settings import Settings
from convert_cli.source import deferred
from convert_cli.source.model import Source
from tests import tiny as checkpoints
from tests.compress.test_encoding import decoded

LENGTH = 16
SETTINGS = Settings(length=LENGTH)
TWO_LAYERS = {"num_hidden_layers": 2}


EXPORT, GRAPHS = calibration.export, {}


def export_once(source, settings):
    if (key := (source.location.folder, settings)) not in GRAPHS:
        GRAPHS[key] = EXPORT(source, settings)
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(GRAPHS[key], {}))
    return graph


@pytest.fixture(autouse=True)
def little_text(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "export", export_once)
    monkeypatch.setattr(text, "_LENGTH", LENGTH)
    monkeypatch.setattr(text, "TOKENS", 40 * LENGTH)
    monkeypatch.setattr(text, "_STEPS", LENGTH)
    monkeypatch.setattr(
        calibration_prompts, "DOCUMENTS", [prompt.encode("ascii", "replace").decode()[:4] for prompt in DOCUMENTS]
    )


@functools.cache
def opened(folder, most_weights=None, rotates=False):
    source = Source.open(str(folder))

    @functools.cache
    def plan_for(settings):
        task = tasks.of(settings)
        graph = export_once(source, settings)
        rotation.rewrite(graph, adds_products=True) if rotates else None
        return exporting.plan(graph, task.interface, most_weights=most_weights)

    return source, plan_for


@pytest.fixture
def compressed(tmp_path):
    def run(folder, *options, settings=SETTINGS, progress=silent, text=None, **named):
        source, plan_for = opened(folder)
        return compress(source, plan_for(settings), Compression(*options, **named), settings, tmp_path, progress, text)

    return run


@pytest.fixture
def llama(tiny):
    return tiny("llama", **TWO_LAYERS)


def stored(result):
    return {path: [file.read_bytes() for file in packed.files.values()] for path, packed in result.tensors.items()}


def kl(model, ids, changes):
    """Some models give fp32 logits, and a softmax in fp32 would add more error than the changes do."""
    expected = model(ids, use_cache=False).logits.double().log_softmax(-1)
    changed = {path: model.get_parameter(path) + change for path, change in changes.items()}
    actual = torch.func.functional_call(model, changed, (ids,), {"use_cache": False}).logits.double().log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


@pytest.mark.parametrize(
    ("kind", "changes", "most_weights"),
    [
        ("llama", TWO_LAYERS, None),
        ("llama", TWO_LAYERS | {"tie_word_embeddings": True, "vocab_size": 1024, "intermediate_size": 128}, 8000),
        ("gemma4_text", {}, None),
        ("mixtral", TWO_LAYERS, None),
        ("mamba2", TWO_LAYERS, None),
        ("qwen3_5_text", TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}, None),
    ],
    ids=["rotated", "whitened and split", "gemma4", "experts", "mamba2", "delta rule"],
)
@torch.no_grad()
@pytest.mark.sweep
def test_measured_losses_predict_the_kl_of_the_model_itself(kind, changes, most_weights, tiny, tmp_path):
    folder, generator = tiny(kind, **changes), torch.Generator().manual_seed(0)
    source, plan_for = opened(folder, most_weights, rotates=True)
    model = AutoModelForCausalLM.from_pretrained(folder, **exporting.IMPLEMENTATIONS).double()
    calibrated = calibration.Calibrated(source, None, SETTINGS, cache.KeptResults(tmp_path), silent)
    parts = inventory.matrices(inventory.weights_of(plan_for(SETTINGS)))
    matrices = [path for path, weight in model.named_parameters() if inventory.is_matrix(weight)]
    stacks = [path for path in matrices if model.get_parameter(path).dim() == 3]
    for path in (matrices[0], matrices[1], matrices[-2], matrices[-1], *stacks[:2]):
        # The noise is too small to change which experts are chosen.
        noise, predicted = torch.randn(model.get_parameter(path).shape, generator=generator) * 1e-5, 0.0
        for name, tensor in ((name, x) for name, x in parts.items() if derivation(x).path == path):
            made = derivation(tensor)
            errors = deferred.whole(made.basis.of(noise)) if made.basis else noise
            for number, error in enumerate(errors.view(-1, *errors.shape[-2:])):
                usage, rows = calibrated.usage(name, tensor, number), error[made.first_row :][: tensor.shape[-2]]
                predicted += float(((rows @ usage.moments[0]) * rows).sum(1) @ usage.row_shares) * made.scale**2
        assert 0.5 < predicted / kl(model, calibrated.ids, {path: noise}) < 2, path


@torch.no_grad()
def test_the_budget_goes_to_the_sensitive_tensor(tmp_path, compressed):
    model = checkpoints.build("llama", **TWO_LAYERS)
    # Beside this, the second layer adds little to the residual stream. No weight is any harder to round for it.
    model.model.layers[0].mlp.down_proj.weight *= 30
    folder = checkpoints.save(model, tmp_path / "model")
    result, blind = (compressed(folder, "int4", calibration, bits=6) for calibration in (None, "none"))

    def raised_layers(tensors):
        return {path.split(".")[2] for path in tensors if tensors[path].format == "int8" and ".layers." in path}

    assert raised_layers(result.tensors) == {"0"} != raised_layers(blind.tensors)
    count = sum(weight.numel() for weight in model.parameters())
    kept = sum(2 * weight.numel() for path, weight in model.named_parameters() if path not in result.tensors)
    assert result.bits_per_weight == 8 * (kept + sum(packed.bytes for packed in result.tensors.values())) / count
    assert 5.7 < result.bits_per_weight <= 6
    assert result.bits_per_weight < result.budget_for(0.2, 0.1) < result.budget_for(0.2, 0.01) < 9


def test_the_same_options_give_the_same_bytes_and_a_file_gives_others(llama, compressed, tmp_path, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0")
    reports = []
    first = compressed(llama, "lut4", bits=4.75, progress=lambda *report: reports.append(report))
    torch.manual_seed(1)
    assert stored(first) == stored(compressed(llama, "lut4", bits=4.75))
    assert first.bits_per_weight <= 4.75
    assert {packed.format for packed in first.tensors.values()} <= {"lut4", "lut6", "int8"}
    done, total = zip(*(report[1:] for report in reports if report[0] == "Compressing weights"), strict=True)
    assert list(done) == sorted(done) and set(total) == {done[-1]}
    assert stored(first) != stored(compressed(llama, "lut4", "text.txt", 4.75, text=" ".join(map(str, range(400)))))
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def work(monkeypatch):
    """Counts the steps of writing, the backward passes and the encodings."""
    counts = collections.Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([name]) or function(*given))

    count(text, "_step"), count(sensitivity.Backpropagation, "_pull_back"), count(encoding.Encoder, "encode")
    return counts


def test_kept_results_serve_other_forms_and_formats_but_no_other_model(tiny, compressed, work, tmp_path):
    folder = tiny("llama", **TWO_LAYERS, tie_word_embeddings=True)
    first = stored(compressed(folder, "int4"))
    assert len(work) == 3
    work.clear()
    assert stored(compressed(folder, "int4", settings=Settings(context=24))) == first and not work
    compressed(folder, "lut6")
    assert set(work) == {"encode"}
    # One weight differs, in a row that no sample of rows would take.
    other = shutil.copytree(folder, tmp_path / "other")
    weights = safetensors.torch.load_file(other / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][1, 1] += 1
    safetensors.torch.save_file(weights, other / "model.safetensors")
    compressed(other, "int4")
    assert len(work) == 3


def test_an_interrupted_run_goes_on_from_its_last_layer(tiny, compressed, work, tmp_path, monkeypatch):
    folder = tiny("llama", **TWO_LAYERS, tie_word_embeddings=True)
    expected, whole = stored(compressed(folder, "int4")), work.copy()
    shutil.rmtree(tmp_path / "cache")
    work.clear()
    for stops in (lambda: work["_pull_back"] == 2, lambda: work["encode"] == 5):

        def interrupt(*report, stops=stops):
            if stops() and report[0].startswith(("Measuring", "Compressing")):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            compressed(folder, "int4", progress=interrupt)
    assert stored(compressed(folder, "int4")) == expected
    assert work == whole + collections.Counter(encode=1)


@pytest.mark.parametrize("text", [None, "none"])
def test_a_default_budget_grows_until_the_estimate_fits_the_gate(text, llama, compressed, monkeypatch):
    usual = compressed(llama, "int4", text, bits=5)
    monkeypatch.setattr(pipeline, "most_loss", lambda *given: usual._loss)
    raised = compressed(llama, "int4", text)
    assert raised._loss < 0.7 * usual._loss and 5.1 < raised.bits_per_weight < 7
    assert any("default budget was raised" in note for note in raised.notes)
    assert usual.bits_per_weight <= 5


@torch.no_grad()
def test_each_expert_is_rounded_for_the_tokens_that_it_sees(tiny, compressed):
    folder, pins = tiny("mixtral", **TWO_LAYERS), (("*", "fp16"), ("*.experts.*", "int4"))
    model, ids = AutoModelForCausalLM.from_pretrained(folder, **exporting.IMPLEMENTATIONS), written(folder)
    losses = []
    for result in (compressed(folder, "int4", given, tensor_formats=pins) for given in (None, "none")):
        assert len(result.tensors) == 4 and not any("does not reach" in note for note in result.notes)
        changes = {path: decoded(packed) - model.get_parameter(path) for path, packed in result.tensors.items()}
        losses.append(kl(model, ids, changes))
    assert losses[0] < 0.8 * losses[1]


def written(folder):
    source = opened(folder)[0]
    return text.Writer.of(source).write(export_once(source, SETTINGS), silent)


@pytest.mark.parametrize("kind", ["llama", "mamba2"])
@torch.no_grad()
def test_the_default_text_is_the_models_own(kind, tiny):
    folder = tiny(kind, **TWO_LAYERS)
    ids = written(folder)
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[:, 4:-1]
    assert ids.shape == (40, LENGTH)
    # It is drawn from the likeliest 100 tokens of 320.
    assert (logits > logits.gather(-1, ids[:, 5:, None])).sum(-1).max() < 110


@pytest.mark.parametrize("kind", ["llama", "mamba2"])
@torch.no_grad()
def test_large_caches_write_fewer_texts_side_by_side(kind, tiny, monkeypatch):
    folder, sizes, step = tiny(kind, **TWO_LAYERS), [], text._step

    def spy(*arguments):
        logits, cache = step(*arguments)
        sizes.append(len(pickle.dumps(cache)))
        return logits, cache

    monkeypatch.setattr(text, "_step", spy)
    monkeypatch.setattr(text, "_STEPS", 8)
    written(folder)
    most = max(sizes) // 2
    sizes.clear()
    monkeypatch.setattr(text, "_CACHE_BYTES", most * 0.7)
    assert written(folder).shape == (40, LENGTH)
    assert most / 2 < max(sizes) < most


def test_the_openings_share_no_phrase_with_the_gate():
    gate = " ".join(" ".join(PASSAGES).lower().split())
    for prompt in (*DOCUMENTS, *REQUESTS):
        words = prompt.lower().split()
        assert not any(" ".join(words[at : at + 4]) in gate for at in range(max(1, len(words) - 3))), prompt


def test_a_long_file_is_sampled_to_its_end_and_a_short_one_refused(llama, monkeypatch):
    source, long = opened(llama)[0], "".join(letter * 50_000 for letter in "abcd")
    ids = text.from_user(source, long)
    assert [letter for letter, _ in itertools.groupby(source.tokenizer.decode(ids.flatten()))] == list("abcd")
    monkeypatch.setattr(text, "LEAST_CALIBRATION_TOKENS", 100_000)
    with pytest.raises(InputError, match="too short"):
        text.from_user(source, long)


def test_a_table_of_positions_is_compressed_as_the_package_has_it(tiny, compressed):
    result = compressed(tiny("gpt2", num_hidden_layers=1), "int4", settings=Settings(context=64))
    assert result.tensors["transformer.wpe.weight"].shape == (4096, 64)
    assert "Calibration does not reach transformer.wpe.weight: rounded without it." in result.notes


def test_formats_are_set_by_name_and_the_last_pattern_wins(llama, compressed):
    pins = (("*.mlp.*", "lut6"), ("*.1.mlp.up*", "int8"), ("lm_head.weight", "fp16"))
    formats = {
        path: packed.format for path, packed in compressed(llama, "int4", "none", tensor_formats=pins).tensors.items()
    }
    assert [formats[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1)] == ["lut6", "int8"]
    assert formats["model.embed_tokens.weight"] == "int4" and "lm_head.weight" not in formats


def test_without_calibration_spare_bits_go_to_the_head_first(llama, compressed):
    least = compressed(llama, "lut4", "none", tensor_formats=(("*", "lut4"),)).bits_per_weight
    result = compressed(llama, "lut4", "none", bits=least + 0.7)
    assert result.tensors["lm_head.weight"].format != "lut4"


def test_a_pattern_covers_the_parts_of_a_split_table():
    weights = {f"table.weight.from_{start}": [torch.zeros(64, 64)] for start in (0, 64)}
    weights["twice.weight"] = [torch.zeros(64, 64), torch.ones(64, 64)]
    entries = inventory.entries(weights, Compression("int4", tensor_formats=(("table.weight", "int8"),)))
    assert [entry.formats for entry in entries] == [("int8",), ("int8",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bits": 4.2}, r"Give --bits 4\.\d+ or more"), ({"tensor_formats": (("*embd*", "int8"),)}, r"layers\.\*\.mlp")],
)
def test_what_cannot_be_met_is_refused_before_any_work(options, message, llama, compressed):
    with pytest.raises(InputError, match=message):
        compressed(llama, "int4", progress=lambda *report: pytest.fail("work began"), **options)


@torch.no_grad()
def test_a_checkpoint_on_a_grid_is_kept_and_takes_no_more_bits(tmp_path, compressed):
    model = checkpoints.build("llama", **TWO_LAYERS)
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        weight.mul_(32).round_().clamp_(-8, 7).div_(32)
    folder = checkpoints.save(model, tmp_path / "model")
    result = compressed(folder, "int4", bits=8)
    assert {(packed.format, packed.error) for packed in result.tensors.values()} == {("int4", 0)}
    assert "kept on it" in result.notes[-1]
    assert "--weights int4 would keep" in compressed(folder, "lut4", "none").notes[-1]
