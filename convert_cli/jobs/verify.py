"""`convert verify PACKAGE`: runs the gate on a stored package."""

from pathlib import Path
from typing import Any

from convert_cli import presets
from convert_cli.errors import InputError
from convert_cli.jobs import garbage, noise, outputs
from convert_cli.parity import prompts
from convert_cli.parity.record import Report
from convert_cli.progress import Progress, silent
from convert_cli.settings import GateOptions, names
from convert_cli.textfile import expanded


@garbage.collected_rarely()
def verify(
    package: str | Path,
    *,
    model: str | Path | None = None,
    revision: str | None = None,
    base: str | Path | None = None,
    tokenizer: str | Path | None = None,
    subfolder: str | None = None,
    reference: str | Path | None = None,
    save_reference: str | Path | None = None,
    reports: outputs.Paths = (),
    trust_remote_code: bool = False,
    verbose: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Report:
    """`options` are the gate's. A preset given as `model` supplies those that are left out."""
    path = expanded(package)
    presets.refuse_unknown(options, names(GateOptions))
    parts = {"base": base, "tokenizer": tokenizer, "subfolder": subfolder}
    request = presets.resolve(model, options | parts | {"revision": revision}) if model else None
    gate_options = request.gate if request else presets.pick(GateOptions, options)
    if reference and save_reference:
        raise InputError("A saved reference brings its own results.", "Leave out --reference to make one.")
    inputs = [
        name
        for name in (path, reference, gate_options.prompts, *(request.files if request else ()), base, tokenizer)
        if name
    ]
    report_paths = outputs.report_paths(reports, inputs)
    if save_reference:
        outputs.check_writable(expanded(save_reference), inputs)
    given = prompts.read(gate_options.prompts)
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Give the path of a .mlpackage folder.")

    progress("Loading PyTorch and coremltools")
    with noise.libraries(verbose):
        from convert_cli import backends
        from convert_cli.jobs import opening
        from convert_cli.jobs.verifying import Verification
        from convert_cli.package.bundle import Bundle
        from convert_cli.package.metadata import FORMAT_KEY

        backend = backends.at(path)
        bundle = backend.open(path)
        verification = Verification(bundle, gate_options, given, trust_remote_code, progress)
        if isinstance(bundle, Bundle) and FORMAT_KEY not in bundle.packages[0].metadata:
            if not request or reference or save_reference:
                raise InputError(
                    f"{path} was not made by coreml-convert.",
                    "Give --model with the model that it was made from, and no saved reference.",
                )
            report = verification.as_foreign(opening.open_source(request, trust_remote_code, progress))
        else:
            backend.choose_runtime(gate_options.runtime, bundle.metadata.settings)
            if reference:
                report = verification.against_saved(expanded(reference))
            else:
                source = opening.reopen_source(
                    path, bundle.metadata, request, revision, trust_remote_code, progress, presets.source_options(parts)
                )
                report = verification.against_model(source, expanded(save_reference) if save_reference else None)
    outputs.write_reports(report, report_paths)
    return report
