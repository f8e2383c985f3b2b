"""A small fine-tune that routes requests, as a team would ship it: its replies decide which variant passes."""

import json
import random

import pytest
import torch

import convert_cli
from convert_cli import tasks
from convert_cli.parity import drafting, suite
from convert_cli.parity.prompts import Prompt
from convert_cli.progress import silent
from convert_cli.report import files
from convert_cli.settings import Settings
from convert_cli.source.model import Source
from tests import tiny as checkpoints

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}<eos>{% endfor %}{{ 'a' if add_generation_prompt }}"
ROUTES = ["<|order|>", "<|refund|>", "<|other|>"]
REQUESTS = [f"{number * 7919 % 10**4:04}" for number in range(100)]


def chat(request):
    return [{"role": "user", "content": request}]


def greedy(model, ids, count):
    for _ in range(count):
        ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]
    return ids[-count:]


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """It has learnt by heart a route and a ticket for each request, with all of its few weights."""
    tokenizer, draw = checkpoints.tokenizer(), random.Random(0)
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(ROUTES)
    answers = [f"{draw.choice(ROUTES)}{draw.randrange(10**5):05}" for _ in REQUESTS]
    ids = torch.tensor(
        [tokenizer.encode(f"u{one}<eos>a{answer}<eos>") for one, answer in zip(REQUESTS, answers, strict=True)]
    )
    model = checkpoints.build("llama", num_hidden_layers=1, hidden_size=32, intermediate_size=64).train()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        optimiser.zero_grad()
        model(ids, labels=ids.where(torch.arange(ids.shape[1]) > 6, -100)).loss.backward()
        optimiser.step()
    folder = checkpoints.save(model, tmp_path_factory.mktemp("router") / "router")
    tokenizer.save_pretrained(folder)
    lines = [json.dumps({"messages": chat(request)}) for request in REQUESTS[:32]]
    (folder.parent / "prompts.jsonl").write_text("\n".join(lines))
    return folder, answers


@pytest.fixture(scope="module")
def compared(router):
    home = router[0].parent
    options = {"context": 40, "calibration": "none", "prompts": home / "prompts.jsonl", "output": home / "kept"}
    # A budget that is given does not grow to meet the gate. With the limit on KL out of the way, only replies decide.
    (home / "router.toml").write_text('model = "./router"\nweights = "int4"\nbits = 6')
    return convert_cli.compare(home / "router.toml", variants="int8,int4", max_kl=100, **options)


def test_int4_fails_on_its_replies_and_int8_passes(router, compared):
    int8, int4 = compared.variants
    assert (int8.verdict, int4.verdict, compared.smallest_passing) == ("pass", "fail", "int8")
    own = [reply for reply in int8.replies if reply.verdict]
    assert [reply.prompt for reply in own] == REQUESTS[:32]
    assert sum(reply.reference == reply.package == answer for reply, answer in zip(own, router[1], strict=False)) > 24
    assert all("of the reply" in failure.reason for failure in int4.failures)
    assert "--max-reply-gap" in int4.advice[-1]
    built_in = [reply.probe for reply in int4.replies if reply.verdict is None]
    assert built_in == ["chat 2", "chat 3"] and not set(built_in) & {failure.probe for failure in int4.failures}


def test_the_packages_side_is_what_it_generates(router, compared, cli):
    reply = next(reply for reply in compared.variants[1].replies if reply.verdict == "fail")
    package = router[0].parent / "kept" / compared.variants[1].package
    status, text, _ = cli("generate", package, reply.prompt, "--chat")
    assert status == 0 and package.name == "router-int4.failed.mlpackage"
    assert text.strip() == reply.package.strip() != reply.reference


def test_a_comparison_ends_with_the_variant_to_ship(router, compared):
    int8, int4 = compared.variants
    # The embedding is only looked up in, and a call needs room for more than the weights.
    # int4 also reads its rotation, 64 by 64 in fp16, which is a third of so small a model.
    assert 0 < int4.device.read_per_token - 64 * 64 * 2 < int8.device.read_per_token < int8.device.memory - 320 * 32
    assert "The smallest variant that meets the limits is `int8`" in files.render(compared, "a.md")
    card = (router[0].parent / "kept" / "router-int8.card.md").read_text()
    assert "PASS" in card and "simulator" in card and REQUESTS[1] not in card


def test_a_saved_reference_holds_the_replies_and_a_near_tie_can_be_widened(router, compared, tmp_path):
    package, saved = router[0].parent / "kept" / compared.variants[1].package, tmp_path / "saved"
    options = {"max_kl": 100, "prompts": router[0].parent / "prompts.jsonl"}
    (lax,) = convert_cli.verify(package, save_reference=saved, max_reply_gap=1, **options).variants
    (again,) = convert_cli.verify(package, reference=saved, **options).variants
    assert (lax.verdict, again.verdict) == ("pass", "fail")
    texts = ([(reply.reference, reply.package) for reply in one.replies] for one in (again, compared.variants[1]))
    assert next(texts) == next(texts)


def test_more_prompts_never_rescue_a_package(router, compared, tmp_path):
    package = router[0].parent / "kept" / compared.variants[1].package
    kl = {probe.name: probe.mean_kl for probe in compared.variants[1].probes if probe.name.startswith("line")}
    options = {"prompts": router[0].parent / "prompts.jsonl", "max_reply_gap": 1, "max_kl": 0.99 * max(kl.values())}
    failures = convert_cli.verify(package, **options).variants[0].failures
    assert sum(kl.values()) / len(kl) < options["max_kl"] and max(kl, key=kl.get) in {one.probe for one in failures}


@pytest.mark.parametrize("kind", ["gpt2", "mamba2", "bloom"])
def test_batched_drafts_are_each_prompts_own_greedy_reply(kind, tiny):
    changes = {"num_hidden_layers": 1} | ({"max_position_embeddings": 16} if kind == "gpt2" else {})
    source, settings = Source.open(str(tiny(kind, **changes))), Settings(context=16)
    prompts = [Prompt(1, "ab"), Prompt(2, "three"), Prompt(3, "just sixteen now")]
    probes = drafting.with_replies(source, suite.build(source, tasks.of(settings), prompts), tasks.of(settings), silent)
    for probe in probes[-3:-1]:
        prompt, draft = list(probe.ids[: probe.reply_start + 1]), list(probe.ids[probe.reply_start + 1 :])
        assert len(probe.ids) == 16 and draft == greedy(checkpoints.build(kind, **changes), prompt, len(draft))
    assert probes[-1].reply_start == 15
