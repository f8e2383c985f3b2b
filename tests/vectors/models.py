"""Tiny embedding models, rerankers and classifiers, saved by sentence-transformers and transformers themselves."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests import tiny

_ONE_LAYER = {"num_hidden_layers": 1, "max_position_embeddings": 130}
_CHANGES = {
    "gemma3_text": {"use_bidirectional_attention": True, "num_hidden_layers": 2, "layer_types": None},
    "qwen3": {"layer_types": None},
}


def tokenizer(has_types=True):
    """Bytes between an opening and a closing token, as BERT has them."""
    made = tiny.tokenizer()
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A <eos>", "<bos> $A <eos> $B:1 <eos>:1", [("<bos>", 1), ("<eos>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made.backend_tokenizer,
        model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        **made.special_tokens_map,
    )


def backbone(folder, kind="bert", auto=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    config = tiny.config(kind, **_ONE_LAYER | _CHANGES.get(kind, {}) | changes)
    tiny.randomise(auto.from_config(config)).save_pretrained(folder)
    tokenizer(has_types=getattr(config, "type_vocab_size", 0) > 1).save_pretrained(folder)
    return folder


def classifier(folder, kind="bert", **changes):
    return backbone(folder, kind, transformers.AutoModelForSequenceClassification, **changes)


def embedding(folder, pooling=None, after=(), kind="bert", changes=None, transformer=None, **settings):
    """`pooling`, `transformer` and `settings` are the arguments of the library's classes."""
    first = modules.Transformer(str(backbone(folder, kind, **changes or {})), **transformer or {})
    layers = [modules.Pooling(64, **pooling or {}), *map(tiny.randomise, after)]
    SentenceTransformer(modules=[first, *layers], **settings).save(str(folder), create_model_card=False)
    return folder


def embedding_gemma(folder):
    """With the modules and the prompts of the published model, and a sliding window that padding outlasts."""
    dense = [modules.Dense(*sizes, bias=False, activation_function=None) for sizes in ((64, 128), (128, 64))]
    prompts = {"query": "task: search result | query: ", "document": "title: none | text: "}
    changes = {"layer_types": ["sliding_attention", "full_attention"]}
    return embedding(folder, None, [*dense, modules.Normalize()], "gemma3_text", changes, prompts=prompts)


def language_model_reranker(folder):
    """As Qwen3-Reranker: the pair goes through a chat template, and the score is one token's logit less another's."""
    from sentence_transformers.cross_encoder.modules import LogitScore

    backbone(folder, "qwen3", transformers.AutoModelForCausalLM)
    template = "{% for turn in messages %}{{ turn.role[0] }}: {{ turn.content }}\n{% endfor %}?"
    (folder / "chat_template.jinja").write_text(template)
    first = modules.Transformer(str(folder), transformer_task="text-generation")
    made = CrossEncoder(modules=[first, LogitScore(40, 41)], prompts={"judge": "Is it?"}, default_prompt_name="judge")
    made.save(str(folder), create_model_card=False)
    return folder
