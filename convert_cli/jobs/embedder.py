"""Runs texts through a saved package that answers each with one vector, as an app would."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from convert_cli import backends, tasks
from convert_cli.calls import Call
from convert_cli.errors import ConversionError, InputError
from convert_cli.package import filenames
from convert_cli.parity import tokenizer_check
from convert_cli.settings import GateOptions
from convert_cli.source import tokenizer as tokenizers
from convert_cli.tasks.tokenising import Encoded, PackageUsage, Text, TextEncoder
from convert_cli.tasks.vector import VectorTask


class Embedder:
    def __init__(self, path: Path, options: GateOptions, trust_remote_code: bool) -> None:
        self._bundle, self._options = backends.at(path).open(path), options
        metadata, folder = self._bundle.metadata, filenames.tokenizer_of(path.resolve())
        if not isinstance(task := tasks.of(metadata.settings), VectorTask):
            raise InputError(
                f"{path} is for {task.purpose}, and gives no vector for a text.", "Try `convert generate`."
            )
        try:
            self.task, self.usage = task, TypeAdapter(PackageUsage).validate_python(metadata.usage)
        except ValidationError as error:
            raise InputError(f"The metadata of {path} is damaged (usage).", "Convert it again.") from error
        tokenizer, faults = tokenizer_check.check(folder, [metadata.tokenizer], trust_remote_code)
        if faults:
            raise InputError(
                f"{faults[0].rstrip('.')}.", "Keep the tokenizer that was written with the package beside it."
            )
        self._encoder = TextEncoder(tokenizer, self.usage, tokenizers.embedding_rows(folder))

    def encode(self, texts: Iterable[str], query: str | None, prompt_name: str | None, truncate: bool) -> list[Encoded]:
        """All are encoded before any is run, so that a bad one is refused at once."""
        task, encoded = self.task, []
        if_too_long = f"Shorten it, give --truncate to drop its end, or convert with a larger --{task.size_option}."
        for number, text in enumerate(texts, 1):
            if not isinstance(text, str) or not isinstance(query, str | None):
                raise InputError(f"Text {number} or its query is not a string.", "Give the first of a pair as `query`.")
            given = task.accepted(Text(text, query, prompt_name), label := f"Text {number}")
            encoded.append(self._encoder.encode(given, label, task.size, truncate, if_too_long))
        if not encoded:
            raise InputError("There is no text.", "Give at least one.")
        return encoded

    def run(self, texts: Sequence[Encoded]) -> np.ndarray:
        runs = [[Call(self.task.feed(one, self.task.length_for(one), self.usage.pad_id), [0])] for one in texts]
        runtime = backends.of(self.task.settings).run(self._bundle, self._options)
        vectors = torch.cat(list(runtime.output_rows(runs)))
        if not (is_finite := vectors.isfinite().all(1)).all():
            raise ConversionError(
                f"The package gives NaN or infinity for text {int(is_finite.int().argmin()) + 1}.",
                "`convert verify --prompts` with that text names the op.",
            )
        return self.task.results(vectors, self.usage).numpy()
