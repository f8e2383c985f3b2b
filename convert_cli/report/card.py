"""The model card that is written beside a package, in the form that the Hugging Face Hub reads."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from convert_cli import tasks
from convert_cli.package import filenames
from convert_cli.parity.record import Report
from convert_cli.report import markdown, sentences, tables
from convert_cli.report.sentences import Name
from convert_cli.report.text import visible

if TYPE_CHECKING:
    from convert_cli.package.metadata import Metadata


def render(package: Path, metadata: "Metadata", report: Report | None, notes: Sequence[str] = ()) -> str:
    """A card is published, so it has the gate's figures and none of the user's prompts."""
    return "\n\n".join(_blocks(package, metadata, report, notes)) + "\n"


def _blocks(package: Path, metadata: "Metadata", report: Report | None, notes: Sequence[str]) -> Iterator[str]:
    credits = metadata.credits
    if report and report.verdict == "fail" and not filenames.is_folder(package):
        package = filenames.failed(package)
    yield _front_matter(metadata)
    framework = "Core AI" if metadata.settings.is_core_ai else "Core ML"
    yield f"# {markdown.sentence([Name(visible(metadata.model))])} for {framework}"
    yield markdown.sentence(
        [
            f"Converted with coreml-convert {metadata.version}. The tokenizer is in ",
            Name(visible(filenames.tokenizer_of(package).name)),
            ".",
        ]
    )
    facts = {
        "Model": metadata.model,
        "Revision": metadata.revision,
        "Author": credits.author,
        "Licence": credits.licence_name,
        "Package": tasks.of(metadata.settings),
        **{name.replace("_", " ").capitalize(): value for name, value in metadata.recipe.items()},
    }
    yield markdown.bullets([f"{name}: ", Name(visible(str(value)))] for name, value in facts.items() if value)
    yield from (markdown.sentence([visible(note)]) for note in notes)
    yield "## Parity with PyTorch"
    if report is None:
        yield "This package has not been verified."
        return
    (variant,) = report.variants
    yield markdown.sentence([f"{report.verdict.upper()} against PyTorch in fp32, over {sentences.coverage(variant)}."])
    yield markdown.sentence([f"Runtime: {sentences.runtime(report)}."])
    *figures, verdict = tables.variants(report)
    yield markdown.table([*figures, *tables.matching_replies(report), verdict])
    yield f"{sentences.limits_of(variant)}."


def _front_matter(metadata: "Metadata") -> str:
    """JSON's strings and lists are YAML too."""
    tag = tasks.of(metadata.settings).pipeline_tag
    library = "coreai" if metadata.settings.is_core_ai else "coreml"
    fields: dict[str, object] = {"library_name": library, "pipeline_tag": tag, "tags": [library]}
    # The Hub refuses a base model that is not one of its own.
    if metadata.revision:
        fields |= {"base_model": metadata.model, "base_model_relation": "quantized"}
    fields |= metadata.credits.licence
    return "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in fields.items()), "---"])
