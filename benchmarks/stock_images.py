"""The baseline for `--images`: plain `ct.convert` of SmolVLM's tower, and of a decoder that takes its features.

The decoder is stateless and 32 tokens long, and neither package is checked.

    python -m benchmarks.stock_images MODEL FOLDER
"""

import sys
from pathlib import Path

import coremltools as ct
import torch
from transformers import AutoModelForImageTextToText

import benchmarks.stock  # noqa: F401  (it teaches coremltools the op `alias`)


class Features(torch.nn.Module):
    """A whole tile needs no mask and takes the positions in order, which spares coremltools the ops that it lacks."""

    def __init__(self, model):
        super().__init__()
        self.tower, self.connector = model.model.vision_model, model.model.connector

    def forward(self, pixels):
        embeddings = self.tower.embeddings
        patches = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2) + embeddings.position_embedding.weight
        return self.connector(self.tower.post_layernorm(self.tower.encoder(inputs_embeds=patches).last_hidden_state))


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.decoder, self.head, self.token = model.model.text_model, model.lm_head, model.config.image_token_id

    def forward(self, input_ids, attention_mask, features):
        embedded = torch.where((input_ids == self.token)[..., None], features, self.decoder.embed_tokens(input_ids))
        return self.head(self.decoder(inputs_embeds=embedded, attention_mask=attention_mask, use_cache=False)[0])


def main(source, folder):
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()
    side, width = model.config.vision_config.image_size, model.config.text_config.hidden_size
    text = torch.zeros(1, 32, dtype=torch.int32), torch.ones(1, 32, dtype=torch.int32), torch.zeros(1, 32, width)
    for module, example in ((Features(model), (torch.zeros(1, 3, side, side),)), (Logits(model), text)):
        with torch.no_grad():
            program = torch.export.export(module, example, strict=False).run_decompositions()
        converted = ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
        converted.save(str(Path(folder) / f"{type(module).__name__}.mlpackage"))


if __name__ == "__main__":
    main(*sys.argv[1:])
