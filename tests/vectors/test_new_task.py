"""A new task is one module and its registration. This one says how much of each kind of entity a text names."""

import transformers

import convert_cli
from convert_cli import tasks
from convert_cli.measures import Measure
from convert_cli.report import files
from convert_cli.tasks.vector import VectorTask
from tests.parity.damage import Copy
from tests.vectors import models


class Entities(VectorTask):
    name = purpose = output = "entities"
    answer = "commonest tag"

    @staticmethod
    def recognises(source):
        return source.loader == "AutoModelForTokenClassification"

    def forward(self, model, inputs, mask):
        tags = model(**inputs).logits.softmax(-1)
        return (tags * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def measures(self, weights):
        return [Measure("share_error", "error", 0.05 if weights else 0.002, "max_abs_diff")]

    def figures(self, compared):
        return {"share_error": (compared.actual - compared.expected).abs().amax(1)}

    def answers(self, cases, vectors, usage):
        return [f"tag {tag}" for tag in vectors.argmax(1).tolist()]


def test_it_converts_is_gated_and_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", [*tasks.TASKS, Entities])
    model = models.backbone(tmp_path / "model", auto=transformers.AutoModelForTokenClassification, num_labels=5)
    made = convert_cli.convert(model, output=tmp_path / "a.mlpackage", length=32)
    assert made.passed
    assert 0 < made.report.variants[0].figures["share_error"] < 0.002
    assert "| commonest tag: PyTorch | package | share error |" in files.render(made.report, "a.md")
    assert abs(convert_cli.embed(made.path, "Ada").sum() - 1) < 0.01

    (tmp_path / "damaged").mkdir()
    copy = Copy(made.path, tmp_path / "damaged")
    copy.scale("classifier", 1.2)
    assert "share error" in convert_cli.verify(copy.save(), model=model).variants[0].failures[0].reason
