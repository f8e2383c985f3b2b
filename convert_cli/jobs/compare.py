"""`convert compare MODEL`: builds and checks several variants of a model, and reports them side by side."""

import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convert_cli import presets
from convert_cli.errors import ConversionError, Error, InputError
from convert_cli.jobs import garbage, noise, outputs
from convert_cli.package import destination, filenames
from convert_cli.parity import prompts
from convert_cli.parity.record import DeviceCost, Report
from convert_cli.progress import Progress, silent
from convert_cli.settings import PRECISIONS, WEIGHT_FORMATS, Settings
from convert_cli.textfile import expanded

if TYPE_CHECKING:
    from convert_cli.package.saved import Saved

_ON_PROMPTS = "Built-in text says little of what your own will lose. Give `--prompts` before you choose a variant."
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
    output: str | Path | None = None,
    reports: outputs.Paths = (),
    trust_remote_code: bool = False,
    verbose: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Report:
    """Builds and checks each variant, and keeps them if `output` names a folder. `options` are those of `convert`."""
    request = presets.resolve(model, options)
    if variants is None:
        variants = [*_precisions(request.settings), request.settings.weights or ""]
    listed = variants.split(",") if isinstance(variants, str) else variants
    names = list(dict.fromkeys(name.strip().lower() for name in listed if name.strip()))
    if not names:
        raise InputError("--variants names nothing.", "Give a list such as fp32,fp16,int8.")
    given = prompts.read(request.gate.prompts)
    request.check_compression([request.settings.as_variant(name) for name in names], given)
    report_paths = outputs.report_paths(reports, request.files)
    folder = expanded(output) if output else None
    if folder and (folder.suffix in filenames.SUFFIXES or folder.is_file()):
        raise InputError(f"{folder} cannot hold the packages.", "Give -o a folder.")
    stem, suffix = Path(request.model).resolve().name, filenames.suffix_for(request.settings)

    checked, notes, unbuilt = [], [_ON_FORMATS] * any(name in WEIGHT_FORMATS for name in names), list[Error]()
    with ExitStack() as held:
        # Every destination is claimed before any work is done.
        room = folder or Path(held.enter_context(tempfile.TemporaryDirectory(prefix="coreml-convert-")))
        stagings = {
            name: held.enter_context(destination.staged(room / f"{stem}-{name}{suffix}", suffix != filenames.SUFFIX))
            for name in names
        }
        progress("Loading PyTorch and coremltools")
        held.enter_context(noise.libraries(verbose))
        from convert_cli.jobs.building import Build

        build = Build(request, given, trust_remote_code, room, progress)
        for name, staging in stagings.items():
            try:
                built = build.write(staging.package, build.settings.as_variant(name), room)
                report = _with_cost(build.check(built), built.bundle)
            except (ConversionError, InputError) as error:
                kind = InputError if isinstance(error, InputError) else ConversionError
                unbuilt.append(kind(f"{name} is left out: {error.cause}", error.next_step))
            else:
                checked.append(_kept(staging, built.bundle, report) if folder else report)
                notes += [*report.notes, *built.notes, *staging.notes]
            staging.clear()
    if not checked:
        raise unbuilt[0]
    if not given and any(one.variants[0].is_compressed for one in checked):
        notes.append(_ON_PROMPTS)
    report = _joined(checked, list(dict.fromkeys(notes)), unbuilt)
    outputs.write_reports(report, report_paths)
    if unbuilt:
        raise Incomplete(report, unbuilt[0])
    return report


def _precisions(settings: Settings) -> Iterator[str]:
    """Those that the other options allow, the widest first."""
    for name in reversed(PRECISIONS):
        with suppress(InputError):
            yield settings.as_variant(name).precision


def _with_cost(report: Report, bundle: "Saved") -> Report:
    from convert_cli import backends

    cost = DeviceCost(*backends.of(bundle.metadata.settings).cost(bundle))
    return dataclasses.replace(report, variants=(dataclasses.replace(report.variants[0], device=cost),))


def _kept(staging: destination.Staging, bundle: "Saved", report: Report) -> Report:
    from convert_cli.jobs import provenance

    provenance.write_card(bundle, report, report.notes)
    path = staging.publish(passed=report.verdict == "pass")
    return dataclasses.replace(report, variants=(dataclasses.replace(report.variants[0], package=path.name),))


def _joined(checked: Sequence[Report], notes: Sequence[str], unbuilt: Sequence[Error]) -> Report:
    variants = tuple(one.variants[0] for one in checked)
    passing = sorted((variant for variant in variants if variant.verdict == "pass"), key=lambda variant: variant.bytes)
    return dataclasses.replace(
        checked[0],
        verdict="pass" if not unbuilt and len(passing) == len(variants) else "fail",
        variants=variants,
        notes=(*notes, *(error.cause for error in unbuilt)),
        smallest_passing=passing[0].name if passing else None,
    )
