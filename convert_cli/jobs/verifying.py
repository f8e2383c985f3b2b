"""The three ways to verify a stored package: against its model, against saved results, and as another tool's."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from convert_cli import backends, tasks
from convert_cli.errors import InputError
from convert_cli.jobs import opening, outputs
from convert_cli.package import filenames
from convert_cli.package.bundle import Bundle
from convert_cli.package.saved import Saved
from convert_cli.parity import advice, fingerprint, foreign, prompts, tokenizer_check
from convert_cli.parity.gate import Gate
from convert_cli.parity.record import Failure, Report, with_failures
from convert_cli.parity.saved_schema import Inputs
from convert_cli.progress import Progress
from convert_cli.runtime import selection
from convert_cli.settings import GateOptions
from convert_cli.source.location import Location
from convert_cli.source.model import Source
from convert_cli.textfile import expanded

_UNKNOWN_PROMPTS = "The saved reference is of format 1. Its own prompts were checked, which may not be those given."
_SAVE_AGAIN = "Verify once with the model, --prompts and --save-reference."


@dataclass(frozen=True)
class Verification:
    bundle: Saved
    options: GateOptions
    prompts: Sequence[prompts.Prompt]
    trust_remote_code: bool
    progress: Progress

    @cached_property
    def _gate(self) -> Gate[Any, Any]:
        return tasks.of(self.bundle.metadata.settings).gate(self.options, self.progress)

    def against_model(self, source: Source, save_to: Path | None) -> Report:
        probes = self._gate.probes(source, self.prompts)
        inputs = Inputs(
            weights=fingerprint.of_weights(source),
            tokenizer=tokenizer_check.digests(source.tokenizer),
            prompts=prompts.digest(self.prompts),
        )
        self._match(source.fingerprint, inputs.weights, str(source.location))
        results = self._gate.with_weights_of(self.bundle, self._gate.reference(source, probes), source, None)
        if save_to:
            if self.options.prompts:
                inputs.prompts_file = opening.path_from(save_to.parent, Location(expanded(self.options.prompts)))
            outputs.write(save_to, self._gate.serialise(results, inputs))
        return self._checked(results, self._tokenizer(inputs.tokenizer)[1], source.notes)

    def against_saved(self, path: Path) -> Report:
        saved, coarse, inputs = self._gate.load(path)
        self._match(coarse, inputs.weights, str(path))
        self._match_prompts(path, inputs)
        tokenizer, faults = self._tokenizer(inputs.tokenizer)
        if (results := self._gate.saved_for(self.bundle, saved, None if faults else tokenizer)) is None:
            raise InputError(
                f"{path} was not saved for the compressed weights that {self.bundle.path} holds.",
                "Verify this package once with the model and --save-reference.",
            )
        return self._checked(results, faults, (_UNKNOWN_PROMPTS,) if self.prompts and not inputs.prompts else ())

    def as_foreign(self, source: Source) -> Report:
        assert isinstance(self.bundle, Bundle)
        bundle = foreign.recognise(self.bundle, source)
        settings = bundle.metadata.settings
        selection.choose_runtime(self.options.runtime, settings.ios)
        task = tasks.of_text(settings)
        task.callers = ("apple",)
        gate = task.gate(self.options, self.progress)
        probes = gate.probes(source, self.prompts)
        if "mask" not in bundle.interface.inputs:
            probes = tuple(probe for probe in probes if probe.mask and probe.mask[0])
        report = gate.check(bundle, gate.reference(source, probes), "foreign")
        return dataclasses.replace(report, notes=(*bundle.skipped_checks(), *source.notes))

    def _match(self, coarse: str, fine: str | None, name: str) -> None:
        metadata = self.bundle.metadata
        if coarse != metadata.fingerprint or len({fine, metadata.weights_digest} - {None}) > 1:
            raise InputError(
                f"{self.bundle.path} was made from another model ({metadata.model}) than {name}: their weights differ.",
                "Verify it against that model, or convert again.",
            )

    def _match_prompts(self, path: Path, inputs: Inputs) -> None:
        """Of the file that is given now, or else of the one that was given then, if it is still there."""
        file, current = self.options.prompts, self.prompts
        if not file and inputs.prompts_file and (earlier := path.parent.resolve() / inputs.prompts_file).is_file():
            file, current = str(earlier.resolve()), prompts.read(earlier)
        if file and inputs.prompts and prompts.digest(current) != inputs.prompts:
            raise InputError(f"The prompts in {file} are not those that {path} was saved with.", _SAVE_AGAIN)

    def _tokenizer(self, of_model: Mapping[str, str]) -> tuple[Any, list[str]]:
        folder = filenames.tokenizer_of(self.bundle.path.resolve())
        return tokenizer_check.check(folder, [self.bundle.metadata.tokenizer, of_model], self.trust_remote_code)

    def _checked(self, results: Any, tokenizer_faults: Sequence[str], notes: Sequence[str]) -> Report:
        report = self._gate.check(self.bundle, results, "stored")
        report = dataclasses.replace(report, notes=(*report.notes, *notes))
        found = [Failure("tokenizer", fault) for fault in tokenizer_faults]
        found += (Failure("files", fault) for fault in backends.at(self.bundle.path).damage(self.bundle))
        steps = (*[advice.ON_TOKENIZER] * bool(tokenizer_faults), *report.variants[0].advice)
        return with_failures(report, found, steps)
