"""Published models, which the first run downloads. `make models` has the larger ones."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import convert_cli
from tests.parity.damage import Copy

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return convert_cli.convert(SMOL, output=tmp_path_factory.mktemp("smol") / "smol.mlpackage", context=96)


def test_smollm2_passes_under_both_callers(smol):
    (variant,) = smol.report.variants
    assert variant.verdict == "pass"
    assert max(probe.mean_kl for probe in variant.probes) <= 1e-3
    assert max(layer.reference_peak for layer in variant.layers) > 10_000


def test_smollm2_at_a_fixed_length():
    fp32, fp16 = convert_cli.compare(SMOL, length=32).variants
    assert (fp32.verdict, fp16.verdict) == ("pass", "pass")
    assert (fp32.argmax_agreement, fp32.top_k_overlap) == (1, 1)
    assert fp32.max_abs_diff < 1e-3
    assert max(probe.mean_kl for probe in fp16.probes) <= 1e-3


@pytest.mark.parametrize("chat", [False, True])
def test_generate_gives_transformers_greedy_text(chat, smol, cli):
    prompt, tokenizer = "What is the capital of France?" if chat else "The sea is", AutoTokenizer.from_pretrained(SMOL)
    message = [{"role": "user", "content": prompt}]
    ids = (
        tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
        if chat
        else tokenizer.encode(prompt)
    )
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    status, text, _ = cli("generate", smol.path, prompt, "--max-new-tokens", 32, *["--chat"] * chat)
    new = tokenizer.encode(text.removesuffix("\n")) + [tokenizer.eos_token_id] * chat
    with torch.no_grad():
        logits = model(torch.tensor([ids + new])).logits[0, len(ids) - 1 : -1]
    # Each token is transformers' greedy choice after the same text, or ties with it within the gate's margin. How a
    # processor rounds decides such ties, so they are not counted. Most positions must have none, or this proves little.
    margin = smol.report.variants[0].limits.tie_margin * logits.std(-1)
    best, second = logits.topk(2).values.unbind(-1)
    assert status == 0 and (len(new) == 32) != chat
    assert (best - logits[range(len(new)), new] <= margin).all()
    assert (best - second > margin).float().mean() > 0.5


@pytest.mark.sweep
def test_gpt2s_left_padding_is_held_to_pytorchs_own_rounding_and_no_further(tmp_path):
    done = convert_cli.convert("gpt2", output=tmp_path / "a.mlpackage", length=128, precision="fp32")
    differences = {probe.name: probe.max_abs_diff for probe in done.report.variants[0].probes}
    assert done.passed and differences.pop("padded left") < 0.1 and max(differences.values()) < 1e-3
    damaged = Copy(done.path, tmp_path / "damaged")
    damaged.scale("ln_f", 1 + 3e-5)
    failures = convert_cli.verify(damaged.save(), max_drift=1).variants[0].failures
    assert any(failure.probe == "unpadded" and "max abs diff" in failure.reason for failure in failures)
