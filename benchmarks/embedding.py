"""An embedding model's conversion beside plain `ct.convert`, each as a whole process. Prints Markdown rows.

    python -m benchmarks.embedding [MODEL]

The model must be one that takes the mean of its tokens and normalises it, as the default does.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.speed import Bench, measure

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 128


def stock(source, output):
    """Released coremltools with the least help that makes it convert. The package has one length and is unchecked."""
    import coremltools as ct
    import torch
    from transformers import AutoModel

    import benchmarks.stock  # noqa: F401  (it registers an op that coremltools lacks)

    class Embedding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")

        def forward(self, input_ids, attention_mask):
            hidden = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
            weights = attention_mask[..., None].float()
            return torch.nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1))

    example = tuple(torch.ones(1, LENGTH, dtype=torch.int32) for _ in range(2))
    with torch.no_grad():
        program = torch.export.export(Embedding().eval(), example, strict=False).run_decompositions()
    ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True).save(output)


def median(*arguments):
    return sorted((measure(*arguments) for _ in range(3)), key=lambda one: one.seconds)[1]


def main(model=MINILM):
    print("| model | job | time | peak memory | beside plain `ct.convert` |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        bench, call = Bench(None, Path(scratch)), "import sys, benchmarks.embedding as b; b.stock(*sys.argv[1:])"
        plain = median("-c", call, model, Path(scratch, "stock.mlpackage"))
        bench.row(model, f"plain `ct.convert`, length {LENGTH}", plain)
        for flags in (["--length", str(LENGTH), "--no-verify"], ["--no-verify"], []):
            ours = median("-m", "convert_cli", model, *flags, "-o", bench.package)
            note = f"{plain.seconds / ours.seconds:.1f}x the speed"
            bench.row(model, f"`{' '.join(['convert MODEL', *flags])}`", ours, note)


if __name__ == "__main__":
    main(*sys.argv[1:])
