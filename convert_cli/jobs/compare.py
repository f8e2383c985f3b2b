"""`convert compare MODEL`."""

import dataclasses
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from convert_cli import presets
from convert_cli.errors import ConversionError, Error, InputError
from convert_cli.jobs import garbage, noise, outputs
from convert_cli.package import layout
from convert_cli.parity import prompts
from convert_cli.parity.record import Report
from convert_cli.progress import Progress, silent
from convert_cli.settings import WEIGHT_FORMATS

_ON_FORMATS = "Apple recommends int4 in blocks for the GPU, and palettes (lut4, lut6) for the Neural Engine."


class Incomplete(ConversionError):
    """Some variants could not be built. `report` has the others."""

    def __init__(self, report: Report, first: Error) -> None:
        super().__init__(first.cause, first.next_step)
        self.report = report


@garbage.collected_rarely()
def compare(
    model: str | Path,
    *,
    variants: str | Iterable[str] | None = None,
    reports: outputs.Paths = (),
    trust_remote_code: bool = False,
    verbose: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Report:
    """Builds and checks each variant in a temporary folder. `options` are those of `convert`."""
    request = presets.resolve(model, options)
    if variants is None:
        variants = ["fp32"] * (not request.settings.static) + ["fp16", request.settings.weights or ""]
    listed = variants.split(",") if isinstance(variants, str) else variants
    names = list(dict.fromkeys(name.strip().lower() for name in listed if name.strip()))
    if not names:
        raise InputError("--variants names nothing.", "Give a list such as fp32,fp16,int8.")
    given = prompts.read(request.gate.prompts)
    request.check_compression([request.settings.as_variant(name) for name in names], given)
    report_paths = outputs.report_paths(reports, request.files)

    progress("Loading PyTorch and coremltools")
    with noise.libraries(verbose):
        from convert_cli.jobs.building import Build

        build = Build(request, given, trust_remote_code, Path(tempfile.gettempdir()), progress)
        checked, notes = [], [_ON_FORMATS] * any(name in WEIGHT_FORMATS for name in names)
        unbuilt: list[Error] = []
        for name in names:
            with tempfile.TemporaryDirectory(prefix="coreml-convert-") as folder:
                try:
                    built = build.write(
                        Path(folder, name + layout.SUFFIX), build.settings.as_variant(name), Path(folder)
                    )
                    checked.append(build.check(built))
                    notes += built.notes
                except (ConversionError, InputError) as error:
                    kind = InputError if isinstance(error, InputError) else ConversionError
                    unbuilt.append(kind(f"{name} is left out: {error.cause}", error.next_step))
    if not checked:
        raise unbuilt[0]
    report = dataclasses.replace(
        checked[0],
        verdict="pass" if not unbuilt and all(one.verdict == "pass" for one in checked) else "fail",
        variants=tuple(one.variants[0] for one in checked),
        notes=(*notes, *(error.cause for error in unbuilt)),
    )
    outputs.write_reports(report, report_paths)
    if unbuilt:
        raise Incomplete(report, unbuilt[0])
    return report
