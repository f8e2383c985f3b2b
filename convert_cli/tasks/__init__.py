"""Each kind of package is a task, which knows its inputs, how to export it, how to call it and how to judge it."""

import dataclasses
from typing import TYPE_CHECKING

from convert_cli.errors import InputError
from convert_cli.settings import GENERATION, Settings
from convert_cli.tasks.classifier import Classifier
from convert_cli.tasks.embedding import Embedding, EmbeddingWithoutPrompt
from convert_cli.tasks.engine import Engine
from convert_cli.tasks.fixed import FixedLength
from convert_cli.tasks.image_encoder import ImageEncoder
from convert_cli.tasks.images import WithImages
from convert_cli.tasks.reranker import Reranker
from convert_cli.tasks.stateful import Stateful
from convert_cli.tasks.static import Static
from convert_cli.tasks.task import Task
from convert_cli.tasks.text import TextTask

if TYPE_CHECKING:
    from convert_cli.source.model import Source

# The first that fits is taken.
TASKS: list[type[Task]] = [
    Engine,
    WithImages,
    Static,
    FixedLength,
    Stateful,
    EmbeddingWithoutPrompt,
    Embedding,
    Reranker,
    Classifier,
    ImageEncoder,
]


def of(settings: Settings) -> Task:
    for kind in TASKS:
        if kind.purpose == settings.purpose and kind.applies(settings):
            return kind(settings)
    raise InputError(f"This version has no such package for {settings.purpose}.", "Upgrade coreml-convert.")


def of_text(settings: Settings) -> TextTask:
    """For what only a language model can do."""
    if not isinstance(task := of(settings), TextTask):
        raise InputError(f"This package is for {settings.purpose}, and writes no text.", "Try `convert embed`.")
    return task


def for_model(source: "Source", requested: Settings) -> Task:
    """A model that no task recognises is taken for a language model."""
    purpose = next((kind.purpose for kind in TASKS if kind.recognises(source)), GENERATION)
    return of(of(dataclasses.replace(requested, purpose=purpose)).fitted(source))
