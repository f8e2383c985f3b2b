"""A model as transformers builds it, with deferred weights."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from convert_cli.errors import InputError
from convert_cli.progress import Progress, silent
from convert_cli.source import checkpoint, configuration, deferred
from convert_cli.source import tokenizer as tokenizers
from convert_cli.source.location import Location, locate


@dataclass(frozen=True)
class Source:
    """What is known of a model before its weights are fetched."""

    location: Location
    config: Any
    tokenizer: Any
    trust_remote_code: bool
    progress: Progress

    @staticmethod
    def open(
        model: str, revision: str | None = None, trust_remote_code: bool = False, progress: Progress = silent
    ) -> "Source":
        location = locate(model, revision, trust_remote_code, progress)
        progress("Reading the model")
        config = configuration.read(location, trust_remote_code)
        tokenizer = tokenizers.load(location.folder, str(location), trust_remote_code)
        return Source(location, config, tokenizer, trust_remote_code, progress)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        settings = self.location.folder / "generation_config.json"
        listed = (
            checkpoint.read_json(settings).get("eos_token_id") if settings.is_file() else None,
            getattr(self.config, "eos_token_id", None),
            getattr(self.config.get_text_config(), "eos_token_id", None),
            self.tokenizer.eos_token_id,
        )
        ids = (token for entry in listed for token in (entry if isinstance(entry, list) else [entry]))
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    @cached_property
    def weights(self) -> dict[str, torch.Tensor]:
        folder = self.location.folder
        files = checkpoint.weight_files(folder, lambda name: self.location.find(name, self.progress))
        if not files and any(folder.glob("*.gguf")):
            raise InputError(f"{self.location} is a GGUF model.", "Convert the transformers model it was made from.")
        if not files:
            raise InputError(f"{self.location} has no weights: neither model.safetensors nor pytorch_model.bin.")
        return checkpoint.tensors(files)

    @cached_property
    def _skeleton(self) -> Any:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=self.trust_remote_code)

    def load(self, **implementations: str) -> Any:
        """A fresh fp32 copy of the model. It is cheap, since no weight is read."""
        model, found = type(self._skeleton).from_pretrained(
            None,
            config=self._skeleton.config,
            state_dict=dict(self.weights),
            dtype=torch.float32,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **implementations,
        )
        # transformers fills such weights at random, and the gate would then agree with the package.
        mend = "Check that config.json and the weights belong together."
        if mismatched := sorted(found["mismatched_keys"]):
            name, stored, expected = mismatched[0]
            raise InputError(f"{name} in {self.location} has shape {list(stored)}, not {list(expected)}.", mend)
        if missing := sorted(found["missing_keys"]):
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(f"{self.location} lacks the weight {missing[0]}{more}.", mend)
        return model.requires_grad_(False)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by their vectors and a row of their largest matrix, however those are named and stored.

        Packages and saved references hold it, so it must never change.
        """
        tensors = [tensor for tensor in self.weights.values() if tensor.is_floating_point() and tensor.dim() in (1, 2)]
        largest = max((tensor.numel() for tensor in tensors), default=0)
        samples = {
            deferred.rows(tensor, torch.tensor([deferred.row_count(tensor) // 2])).numpy().tobytes()
            for tensor in tensors
            if tensor.dim() == 1 or tensor.numel() == largest
        }
        return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]


def layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The members of the outermost lists of modules, by path. A list of plain projections is not a stack."""
    found: dict[str, torch.nn.Module] = {}
    for name, child in model.named_children():
        if isinstance(child, torch.nn.ModuleList) and all(any(member.children()) for member in child):
            found |= {f"{name}.{number}": member for number, member in child.named_children()}
        else:
            found |= {f"{name}.{path}": member for path, member in layers(child).items()}
    return found
