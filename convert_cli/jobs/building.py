"""Takes one model through the stages. Its packages share one export and one run of the reference."""

import dataclasses
import errno
import os
from collections.abc import Sequence
from pathlib import Path

from convert_cli.errors import ConversionError, InputError
from convert_cli.export import pipeline as exporting
from convert_cli.lower import pipeline as lowering
from convert_cli.package import layout, writer
from convert_cli.package.metadata import Metadata
from convert_cli.package.reader import Package
from convert_cli.parity import gate, probes, reference
from convert_cli.parity.prompts import Prompt
from convert_cli.parity.record import Report
from convert_cli.presets import Request
from convert_cli.progress import Progress
from convert_cli.runtime import selection
from convert_cli.runtime.lint import lint
from convert_cli.settings import DEFAULT_CONTEXT, DEFAULT_LENGTH, Settings
from convert_cli.source import configuration, tokenizer
from convert_cli.source.location import Location
from convert_cli.source.model import Source

# Other text may drive the residual stream this much higher than the probes do.
_HEADROOM = 1.5


class Build:
    def __init__(
        self, request: Request, prompts: Sequence[Prompt] | None, trust_remote_code: bool, progress: Progress
    ) -> None:
        """`prompts` is None where nothing will be verified."""
        self._options, self._progress = request.gate, progress
        if prompts is not None:
            selection.choose_runtime(request.gate.runtime, request.settings.ios)
        self.source = Source.open(request.model, request.revision, trust_remote_code, progress)
        self.settings = _fitted(request.settings, self.source)
        probed = None if prompts is None else probes.build(self.source, self.settings, prompts)
        model = self.source.load(**exporting.IMPLEMENTATIONS)
        progress("Exporting with torch.export")
        graph = exporting.export(model, self.settings)
        lowering.check_supported(graph)
        self._reference = reference.run(self.source, probed, progress) if probed else None
        peak = max(self._reference.peaks.values(), default=0.0) if self._reference else 0.0
        self._plan = exporting.plan(graph, peak * _HEADROOM)

    def write(self, path: Path, settings: Settings, home: Path) -> Package:
        """`home` is the folder in which the package will end up."""
        templates = lowering.lower_plan(self._plan, settings, self._progress)
        source, location = self.source, self.source.location
        folder = _path_from(home, location)
        metadata = Metadata(location.name, location.revision, folder, source.fingerprint, settings, source.stop_ids)
        try:
            writer.write(path, self._plan, templates, metadata, self._progress)
            tokenizer.save(source.tokenizer, source.config, location.folder, layout.tokenizer_of(path))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(f"The package cannot be written: {error.strerror}.", "Make room on its disk.") from error
        self._progress("Linting")
        package = Package.open(path)
        if faults := [finding.message for finding in lint(package) if finding.severity == "error"]:
            raise ConversionError(f"Core ML would refuse the package: {faults[0]}")
        return package

    def check(self, package: Package) -> Report:
        assert self._reference is not None
        return gate.check(package, self._reference, self._options, self._progress)


def _fitted(settings: Settings, source: Source) -> Settings:
    limit = configuration.position_limit(source.config)
    if limit and settings.tokens > limit:
        flag = "--context" if settings.context else "--length"
        raise InputError(f"{flag} {settings.tokens} is past the model's {limit} positions.", f"Give at most {limit}.")
    if settings.length or not settings.has_states:
        length = settings.tokens or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)
        return dataclasses.replace(settings, context=None, length=length)
    return dataclasses.replace(settings, context=settings.tokens or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT))


def _path_from(home: Path, location: Location) -> str | None:
    """The way to a model's folder, unless it would spell out the user's home."""
    if location.hub_id:
        return None
    folder, user = location.folder.resolve(), Path.home().resolve()
    if folder.is_relative_to(user) and not home.resolve().is_relative_to(user):
        return None
    return os.path.relpath(folder, home.resolve())
