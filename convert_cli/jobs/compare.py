"""`convert compare MODEL`."""

import dataclasses
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from convert_cli import presets
from convert_cli.errors import InputError
from convert_cli.jobs import noise, outputs
from convert_cli.package import layout
from convert_cli.parity import prompts
from convert_cli.parity.record import Report
from convert_cli.progress import Progress, silent

DEFAULT_VARIANTS = "fp32,fp16"


def compare(
    model: str | Path,
    *,
    variants: str | Iterable[str] = DEFAULT_VARIANTS,
    reports: outputs.Paths = (),
    trust_remote_code: bool = False,
    verbose: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Report:
    """Builds and checks each variant in a temporary folder. `options` are those of `convert`."""
    request = presets.resolve(model, options)
    listed = variants.split(",") if isinstance(variants, str) else variants
    names = list(dict.fromkeys(name.strip().lower() for name in listed if name.strip()))
    if not names:
        raise InputError("--variants names nothing.", f"Give a list such as {DEFAULT_VARIANTS}.")
    for name in names:
        request.settings.as_variant(name)
    report_paths = outputs.report_paths(reports, request.gate.prompts)
    given = prompts.read(request.gate.prompts)

    progress("Loading PyTorch and coremltools")
    with noise.libraries(verbose):
        from convert_cli.jobs.building import Build

        build = Build(request, given, trust_remote_code, progress)
        checked = []
        for name in names:
            with tempfile.TemporaryDirectory(prefix="coreml-convert-") as folder:
                package = build.write(Path(folder, name + layout.SUFFIX), build.settings.as_variant(name), Path(folder))
                checked.append(build.check(package))
    report = dataclasses.replace(
        checked[0],
        verdict="pass" if all(one.verdict == "pass" for one in checked) else "fail",
        variants=tuple(one.variants[0] for one in checked),
    )
    outputs.write_reports(report, report_paths)
    return report
