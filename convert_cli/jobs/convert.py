"""`convert MODEL`: builds a package, runs the gate on it, and puts it in place."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert_cli import presets
from convert_cli.errors import ConversionError, Error, InputError
from convert_cli.jobs import garbage, noise, outputs
from convert_cli.package import destination, filenames
from convert_cli.parity import prompts
from convert_cli.parity.record import Report
from convert_cli.progress import Progress, silent
from convert_cli.settings import Settings
from convert_cli.textfile import expanded


@dataclass(frozen=True)
class Conversion:
    # A package that failed the gate is at NAME.failed.mlpackage.
    path: Path
    bytes: int
    settings: Settings
    # None if the package was not verified.
    report: Report | None
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.report is None or self.report.verdict == "pass"


@garbage.collected_rarely()
def convert(
    model: str | Path,
    *,
    output: str | Path | None = None,
    verify: bool = True,
    reports: outputs.Paths = (),
    trust_remote_code: bool = False,
    verbose: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Conversion:
    """`options` are a preset's keys: `target`, `precision`, `context`, `revision`, `base` and so on, and the gate's."""
    request = presets.resolve(model, options)
    report_paths = outputs.report_paths(reports, request.files)
    if not verify and (report_paths or options.get("prompts")):
        raise InputError("--report and --prompts belong to the gate, which --no-verify skips.", "Leave one out.")
    given = prompts.read(request.gate.prompts) if verify else None
    request.check_compression([request.settings], given)
    suffix = filenames.suffix_for(request.settings)
    path = expanded(output or request.name + suffix)

    with destination.staged(path, suffix != filenames.SUFFIX) as staging:
        progress("Loading PyTorch and coremltools")
        with noise.libraries(verbose):
            from convert_cli.jobs import provenance
            from convert_cli.jobs.building import Build

            build = Build(request, given, trust_remote_code, staging.folder, progress)
            built = build.write(staging.package, build.settings, staging.destination.parent)
            try:
                report = build.check(built) if verify else None
            except Error as error:
                kept = f"The package is kept, unchecked, as {staging.publish(passed=False)}."
                kind = InputError if isinstance(error, InputError) else ConversionError
                raise kind(error.cause, f"{error.next_step} {kept}".strip()) from error
            provenance.write_card(built.bundle, report, build.source.notes)
            notes = [*build.notes, *built.notes, *built.fit]
        progress("Saving")
        path = staging.publish(passed=report is None or report.verdict == "pass")
        notes += staging.notes
    if report:
        report = dataclasses.replace(report, variants=(dataclasses.replace(report.variants[0], package=path.name),))
        outputs.write_reports(report, report_paths)
    return Conversion(path, built.bundle.bytes, build.settings, report, tuple(notes))
