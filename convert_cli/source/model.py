"""A model as transformers builds it, with deferred weights."""

import hashlib
import shutil
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from convert_cli.errors import InputError
from convert_cli.progress import Progress, silent
from convert_cli.settings import NO_BASE
from convert_cli.source import (
    checkpoint,
    configuration,
    deferred,
    loading,
    merging,
    mlx,
    names,
    quantised,
    sentence_files,
    sentence_layers,
)
from convert_cli.source import tokenizer as tokenizers
from convert_cli.source.adapter import Adapter
from convert_cli.source.location import Location, locate


@dataclass(frozen=True)
class Source:
    """What is known of a model before its weights are fetched."""

    location: Location
    config: Any
    tokenizer: Any
    trust_remote_code: bool
    progress: Progress
    # Where the config and the weights are. It is `location`, unless that holds an adapter.
    base: Location
    adapter: Adapter | None
    tokenizer_location: Location
    # The names of the options of `open` that were given.
    given: frozenset[str]
    quantisation: quantised.Scheme | None
    # The base's number of tokens, if the adapter changed it. `config` has the adapter's.
    base_vocabulary: int | None
    # What sentence-transformers saved beside the model, and the name of the class of transformers that loads it.
    sentence: sentence_files.SentenceFiles | None
    loader: str

    @staticmethod
    def open(
        model: str,
        revision: str | None = None,
        trust_remote_code: bool = False,
        progress: Progress = silent,
        *,
        subfolder: str | None = None,
        base: str | None = None,
        base_revision: str | None = None,
        tokenizer: str | None = None,
        tokenizer_revision: str | None = None,
    ) -> "Source":
        find = partial(locate, with_code=trust_remote_code, progress=progress)
        location = find(model, revision, subfolder=subfolder)
        progress("Reading the model")
        sentence = sentence_files.read(location, progress)
        inner, loader = (sentence.location, sentence.auto_class) if sentence else (location, None)
        adapter = None if base == NO_BASE else Adapter.at(inner, bool(base), progress)
        if not adapter:
            if base not in (None, NO_BASE):
                raise InputError(f"{location} holds no adapter, so it has no base.", "Leave out --base.")
            holder = inner
        elif base:
            # The model beside the adapter is at the adapter's own revision and subfolder.
            holder = location if base == str(location) and not base_revision else find(base, base_revision)
        else:
            holder = adapter.named_base(trust_remote_code, progress)
        try:
            config, quantisation = configuration.read(holder, trust_remote_code, loader)
        except quantised.Quantised as error:
            if not adapter:
                raise
            raise InputError(
                f"The base of the adapter {location}: {error.cause}",
                "Give --base with the unquantised model that this base was made from.",
            ) from error
        text, base_vocabulary = config.get_text_config(), None
        loader = loader or configuration.auto_class(config.architectures)
        skeleton = partial(loading.skeleton, config, trust_remote_code, str(holder), loader)
        if adapter and (size := merging.vocabulary(adapter, skeleton())):
            base_vocabulary, text.vocab_size = text.vocab_size, size
        vocabulary = (
            find(tokenizer, tokenizer_revision)
            if tokenizer
            else tokenizers.place_for(inner, holder, trust_remote_code, progress)
        )
        options = {"subfolder": subfolder, "base": base, "tokenizer": tokenizer}
        return Source(
            location=location,
            config=config,
            tokenizer=tokenizers.load(vocabulary.folder, str(vocabulary), trust_remote_code),
            trust_remote_code=trust_remote_code,
            progress=progress,
            base=holder,
            adapter=adapter,
            tokenizer_location=vocabulary,
            given=frozenset(name for name, value in options.items() if value),
            quantisation=quantisation,
            base_vocabulary=base_vocabulary,
            sentence=sentence,
            loader=loader,
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about how the files were taken."""
        notes = []
        if self.adapter:
            notes.append(f"The adapter {self.location.name} is merged into {self.base.name}.")
        if self.quantisation:
            notes.append(f"The weights are decoded from {self.quantisation.name}. Activations are not quantised.")
        if "tokenizer" not in self.given and self.tokenizer_location not in (self.location, self.base):
            notes.append("The tokenizer is taken from the folder above the model's.")
        rows = getattr(self.config.get_text_config(), "vocab_size", None)
        return (*notes, *tokenizers.unknown_token_notes(self.tokenizer, rows))

    @property
    def position_limit(self) -> int | None:
        limit = configuration.position_limit(self.config)
        return limit and limit - loading.first_position(self._skeleton)

    @property
    def _generation_configs(self) -> list[Path]:
        files = (location.folder / "generation_config.json" for location in (self.location, self.base))
        return [file for file in files if file.is_file()]

    @property
    def stop_ids(self) -> tuple[int, ...]:
        listed = (
            *(checkpoint.read_json(file).get("eos_token_id") for file in self._generation_configs),
            getattr(self.config, "eos_token_id", None),
            getattr(self.config.get_text_config(), "eos_token_id", None),
            self.tokenizer.eos_token_id,
        )
        ids = (token for entry in listed for token in (entry if isinstance(entry, list) else [entry]))
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    def save_tokenizer(self, destination: Path) -> None:
        tokenizers.save(self.tokenizer, self.config, self.tokenizer_location.folder, destination)
        for file in self._generation_configs[:1]:
            shutil.copyfile(file, destination / file.name)

    @cached_property
    def _files(self) -> list[Path]:
        folder = self.base.folder
        files = checkpoint.weight_files(folder, lambda name: self.base.find(name, self.progress))
        if not files and any(folder.glob("*.gguf")):
            raise InputError(f"{self.base} is a GGUF model.", "Convert the transformers model it was made from.")
        if not files:
            raise InputError(f"{self.base} has no weights: neither model.safetensors nor pytorch_model.bin.")
        return files

    @cached_property
    def weights(self) -> dict[str, torch.Tensor]:
        """Decoded if they are quantised, under their stored names and without the adapter."""
        own = quantised.decoded(checkpoint.tensors(self._files), self.quantisation, str(self.base))
        return own | sentence_layers.weights(self.sentence, self.progress)

    @cached_property
    def _skeleton(self) -> Any:
        return loading.skeleton(self.config, self.trust_remote_code, str(self.base), self.loader)

    @cached_property
    def _plain_weights(self) -> dict[str, torch.Tensor]:
        """As transformers would have saved them."""
        like, label, is_mlx = self._skeleton, str(self.base), checkpoint.is_mlx(self._files[0])
        weights = names.without_training_wrappers(self.weights, like, label, also=["base_layer"])
        if is_mlx:
            weights = mlx.as_in_transformers(weights, like, label)
        if like.config.model_type != self.config.model_type:
            return weights
        return loading.with_placeholder_towers(weights, like, always=is_mlx)

    def load(self, **implementations: str) -> Any:
        """A fresh fp32 copy of the model. It is cheap, since no weight is read."""
        # The other implementations take all of a layer's experts at once, which for Mixtral is 5.6 GB in fp32.
        load = partial(self._load, {"experts_implementation": "eager", **implementations})
        if self.adapter:
            model = merging.merged(self.adapter, load, self._plain_weights, self._skeleton, self.base_vocabulary)
        else:
            model = load(self._plain_weights)
        if self.sentence:
            model.add_module(sentence_layers.NAME, sentence_layers.build(self.sentence, self.weights))
        # Without a head of its own, a model multiplies by its embedding.
        head = getattr(model.get_output_embeddings() or model.get_input_embeddings(), "weight", None)
        if isinstance(head, deferred.Deferred):
            head.is_head = True
        return model.requires_grad_(False)

    def _load(self, implementations: dict[str, str], weights: dict[str, torch.Tensor]) -> Any:
        if self._skeleton.config.model_type != self.config.model_type:
            weights = names.of_decoder_alone(weights, self._skeleton)
        return loading.load(self._skeleton, weights, implementations, str(self.base))

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by one row of each vector and matrix, however those are named and stored.

        Packages and saved references hold it, so it must never change.
        """
        samples = {
            deferred.rows(tensor, torch.tensor([deferred.row_count(tensor) // 2])).numpy().tobytes()
            for tensor in self.weights.values()
            if tensor.is_floating_point() and tensor.dim() in (1, 2) and tensor.numel()
        }
        adapter = self.adapter.digest if self.adapter else b""
        return hashlib.sha256(b"".join(sorted(samples)) + adapter).hexdigest()[:16]


def layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The members of the outermost lists of modules, by path. A list of plain projections is not a stack."""
    found: dict[str, torch.nn.Module] = {}
    for name, child in model.named_children():
        if isinstance(child, torch.nn.ModuleList) and all(any(member.children()) for member in child):
            found |= {f"{name}.{number}": member for number, member in child.named_children()}
        else:
            found |= {f"{name}.{path}": member for path, member in layers(child).items()}
    return found
