"""Has PyTorch write its greedy reply to each prompt, so that the package can be scored along it.

These replies are drafts: the reference's own pass over the whole text confirms each token.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from convert_cli.errors import ConversionError, Error
from convert_cli.parity.limits import REPLY_TOKENS
from convert_cli.progress import Progress
from convert_cli.source import configuration, deferred
from convert_cli.source.model import Source
from convert_cli.tasks.probes import Probe
from convert_cli.tasks.text import TextTask

# Each token reads every weight. These are the tokens of a built-in reply, for up to so many parameters.
_BUILT_IN_TOKENS = {2e8: 12, 2e9: 6, 5e9: 4, float("inf"): 2}
# A model with up to this many parameters is held in memory while it writes.
_RESIDENT_PARAMETERS = 2e8
_BATCH_TOKENS = 2560
# With --last-logits a fixed-length package takes a whole call for each token, so its replies get this many in all.
_REFED_TOKENS = 8192


@torch.no_grad()
def with_replies(source: Source, probes: Sequence[Probe], task: TextTask, progress: Progress) -> tuple[Probe, ...]:
    prompts = {probe: list(probe.ids[: probe.positions[-1] + 1]) for probe in probes if probe.prompt is not None}
    if not prompts:
        return tuple(probes)
    model = source.load()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if parameters <= _RESIDENT_PARAMETERS:
        _make_resident(model)
    built_in = next(tokens for most, tokens in _BUILT_IN_TOKENS.items() if parameters <= most)
    lengths = {probe: _length(probe, task, REPLY_TOKENS if probe.line else built_in) for probe in prompts}

    batches = list(_batches(prompts, lengths, configuration.position_limit(source.config)))
    replies = {}
    for number, batch in enumerate(batches):
        progress("Writing PyTorch's replies", number, len(batches))
        # The reference's pass predicts the last token anyway.
        steps = max(lengths[probe] for probe in batch) - 1
        texts, stops, more = [prompts[probe] for probe in batch], source.stop_ids, {}
        if batch[0].other_inputs:
            # A further placeholder would have no features, so it ends the reply.
            stops, more = (*stops, model.config.image_token_id), batch[0].other_inputs(torch.tensor(texts))
        drafts = _generate(model, texts, steps, stops, more)
        for probe, draft in zip(batch, drafts, strict=True):
            end = next((at for at, token in enumerate(draft) if token in stops), len(draft))
            replies[probe] = draft[: min(end, lengths[probe] - 1)]
    return tuple(task.with_reply(probe, replies[probe]) if probe in replies else probe for probe in probes)


def _length(probe: Probe, task: TextTask, wanted: int) -> int:
    if task.settings.last_logits and not task.has_states:
        wanted = max(1, min(wanted, _REFED_TOKENS * wanted // (REPLY_TOKENS * task.size)))
    return min(wanted, task.size - probe.positions[-1])


def _make_resident(model: torch.nn.Module) -> None:
    loaded = {id(parameter): torch.nn.Parameter(deferred.whole(parameter), False) for parameter in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, loaded[id(parameter)])


def _batches(
    prompts: dict[Probe, list[int]], lengths: dict[Probe, int], positions: int | None
) -> Iterator[list[Probe]]:
    """A batch runs until its longest reply is written, which must take no prompt past the model's positions."""
    batch: list[Probe] = []
    for probe in sorted(prompts, key=lambda probe: len(prompts[probe])):
        if probe.other_inputs:
            yield [probe]
            continue
        width = len(prompts[probe]) + max(lengths[member] for member in (*batch, probe)) - 1
        if batch and ((len(batch) + 1) * width > _BATCH_TOKENS or width > (positions or width)):
            yield batch
            batch = []
        batch.append(probe)
    if batch:
        yield batch


def _generate(
    model: Any, prompts: list[list[int]], steps: int, stop_ids: Sequence[int], more: dict[str, Any]
) -> list[list[int]]:
    # Older models, and encoders that are used as decoders, count positions from the padding on the left.
    config = model.config.get_text_config()
    is_modern = "position_ids" in inspect.signature(model.forward).parameters or hasattr(config, "layer_types")
    try:
        if steps and is_modern and config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return _with_cache(model, prompts, steps, stop_ids, more)
        return _without_cache(model, prompts, steps, stop_ids)
    except Error:
        raise
    except Exception as error:
        raise ConversionError(
            f"transformers cannot generate with this model. {type(error).__name__}: {error}"
        ) from error


def _with_cache(
    model: Any, prompts: list[list[int]], steps: int, stop_ids: Sequence[int], more: dict[str, Any]
) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    model.generation_config = GenerationConfig(
        max_new_tokens=steps, eos_token_id=list(stop_ids) or None, pad_token_id=0
    )
    written = model.generate(
        ids, attention_mask=mask, logits_processor=[lambda _, logits: deferred.whole(logits)], **more
    )
    return written[:, width:].tolist()


def _without_cache(model: Any, prompts: list[list[int]], steps: int, stop_ids: Sequence[int]) -> list[list[int]]:
    replies: list[list[int]] = [[] for _ in prompts]
    while len(replies[0]) < steps and any(set(reply).isdisjoint(stop_ids) for reply in replies):
        texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        width = max(map(len, texts))
        ids = torch.tensor([text + text[-1:] * (width - len(text)) for text in texts])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        last = torch.tensor([number * width + len(text) - 1 for number, text in enumerate(texts)])
        for reply, token in zip(replies, deferred.rows(logits, last).argmax(-1).tolist(), strict=True):
            reply.append(token)
    return replies
