"""The baseline: released coremltools with the least help that makes it convert a decoder.

The package is stateless, 32 tokens long and unchecked. The model is in memory several times over.

    python -m benchmarks.stock MODEL OUT.mlpackage
"""

import sys

import coremltools as ct
import torch
from coremltools.converters.mil.frontend.torch.torch_op_registry import register_torch_op
from transformers import AutoModelForCausalLM


@register_torch_op(override=True)
def alias(context, node):
    context.add(context[node.inputs[0]], torch_name=node.name)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def main(source, output):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    example = torch.zeros(1, 32, dtype=torch.int32), torch.ones(1, 32, dtype=torch.int32)
    with torch.no_grad():
        program = torch.export.export(Logits(model.eval()), example, strict=False).run_decompositions()
    ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True).save(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
