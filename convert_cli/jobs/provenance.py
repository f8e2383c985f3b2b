"""What a package records about the model and the request that it was made from."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from convert_cli import tasks
from convert_cli.jobs import credits, opening, outputs
from convert_cli.package import filenames
from convert_cli.package.metadata import Metadata
from convert_cli.package.saved import Saved
from convert_cli.parity import fingerprint, tokenizer_check
from convert_cli.parity.record import Report
from convert_cli.presets import Request
from convert_cli.report import card
from convert_cli.settings import Settings
from convert_cli.source.model import Source


def describe(source: Source, request: Request, settings: Settings, home: Path) -> Metadata:
    """`home` is the folder in which the package will end up."""
    location = source.location
    return Metadata(
        model=location.name,
        revision=location.revision,
        folder=opening.path_from(home, location),
        source_options=opening.source_options(source, home),
        fingerprint=source.fingerprint,
        weights_digest=fingerprint.of_weights(source),
        tokenizer=tokenizer_check.digests(source.tokenizer),
        settings=settings,
        stop_ids=source.stop_ids,
        recipe=_recipe(request, settings),
        credits=credits.read(source),
        usage=tasks.of(settings).usage(source),
    )


def write_card(bundle: Saved, report: Report | None, notes: Sequence[str]) -> None:
    """`report` is None for a package that was not verified. `notes` say how the model was read."""
    outputs.write(filenames.card_of(bundle.path), card.render(bundle.path, bundle.metadata, report, notes).encode())


def _recipe(request: Request, settings: Settings) -> dict[str, Any]:
    """A file of calibration text is known by its digest, since its name and its text may be private."""
    recipe: dict[str, Any] = {"calibration": request.tuning.get("calibration")}
    if settings.weights:
        compression = request.compression(settings)
        recipe = dataclasses.asdict(compression) | {"weights": None, "bits": compression.budget}
    if (text := request.calibration_text) is not None:
        recipe["calibration"] = f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
    return {name: value for name, value in recipe.items() if value} | {"transformers": transformers.__version__}
