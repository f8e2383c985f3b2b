"""A LoRA adapter in PEFT's format, merged into its base as deferred arithmetic."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from convert_cli.errors import InputError
from convert_cli.progress import Progress
from convert_cli.source import checkpoint, deferred
from convert_cli.source.location import Location, locate

SETTINGS = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE_FIRST = "Merge it with PEFT's `merge_and_unload`, save the result, and convert that."

# With one of these set, the adapter is more than a sum of low-rank products.
_VARIANTS = re.compile(
    r"use_(?!rslora).*|(?!eva_|runtime_).*_config|alora_invocation_tokens|ensure_weight_tying|layer_replication"
    r"|lora_bias|target_parameters|trainable_token_indices"
)
# The other ways to start training also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_A|embedding_B|A\.weight|B\.weight)")

# From a tensor of the base, and whether its first axis is the inputs', to the tensor that takes its place.
Change = Callable[[torch.Tensor, bool], torch.Tensor]


@dataclass(frozen=True)
class Adapter:
    location: Location
    settings: dict[str, Any]
    progress: Progress

    @staticmethod
    def at(location: Location, progress: Progress) -> "Adapter | None":
        if not (location.folder / SETTINGS).is_file():
            return None
        settings = checkpoint.read_json(location.folder / SETTINGS)
        if (kind := settings.get("peft_type")) != "LORA":
            raise InputError(f"{location} is a {kind} adapter, and only LoRA is merged.", _MERGE_FIRST)
        unmerged = [name for name, value in settings.items() if value and _VARIANTS.fullmatch(name)]
        if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            unmerged.append(f"init_lora_weights={start}")
        if unmerged:
            raise InputError(f"{location} is a LoRA adapter with {unmerged[0]}, which is not merged.", _MERGE_FIRST)
        return Adapter(location, settings, progress)

    def base(self, with_code: bool) -> Location:
        """As in transformers, a model in the adapter's own folder comes before the one that it names."""
        folder = self.location.folder
        if (folder / "config.json").is_file() and checkpoint.weight_files(
            folder, lambda name: self.location.find(name, self.progress)
        ):
            return self.location
        name = self.settings.get("base_model_name_or_path")
        mend = f"Set base_model_name_or_path in its {SETTINGS} to a Hub id or a folder."
        if not name or not isinstance(name, str):
            raise InputError(f"The adapter {self.location} names no base model.", mend)
        if not self.location.hub_id and (folder / name).is_dir():
            return Location(folder / name)
        try:
            return locate(name, self.settings.get("revision"), with_code, self.progress)
        except InputError as error:
            raise InputError(f"The base of the adapter {self.location}: {error.cause}", error.next_step) from error

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        file = next(filter(None, (self.location.find(name, self.progress) for name in _FILES)), None)
        tensors = checkpoint.tensors([file]) if file else {}
        if not tensors:
            raise InputError(f"{self.location} has no weights: neither {' nor '.join(_FILES)}.")
        return {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}

    @cached_property
    def digest(self) -> bytes:
        """Of a row of each tensor, and of the scales."""
        total = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            total.update(deferred.rows(tensor, torch.tensor([deferred.row_count(tensor) // 2])).numpy().tobytes())
            if factor := _FACTOR.fullmatch(name):
                total.update(repr(self._scale(factor[1], min(tensor.shape))).encode())
        return total.digest()

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(alphas, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _changes(self) -> list[tuple[str, Change]]:
        """By the name of a base's tensor. Whole tensors come first, since a product may be added to one of them."""
        replaced: list[tuple[str, Change]] = []
        modules: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in self._tensors.items():
            if factor := _FACTOR.fullmatch(name):
                modules.setdefault(factor[1], {})[factor[2]] = tensor
            else:
                replaced.append((name.replace(".base_layer.", "."), lambda *_, tensor=tensor: tensor))
        return replaced + [(f"{module}.weight", self._sum(module, factors)) for module, factors in modules.items()]

    def _sum(self, module: str, factors: dict[str, torch.Tensor]) -> Change:
        if sorted(factors) not in (["A.weight", "B.weight"], ["embedding_A", "embedding_B"]):
            raise InputError(f"{self.location} lacks a factor of {module}.", "Download or copy it again.")
        down, up = (factors[name] for name in sorted(factors))
        if down.dim() != 2 or up.shape[1:] != down.shape[:1]:
            raise InputError(f"The factors of {module} in {self.location} are not two matrices.", _MERGE_FIRST)
        left, right = up * self._scale(module, len(down)), down.permute(1, 0)

        def add(weight: torch.Tensor, inputs_first: bool) -> torch.Tensor:
            operands = (right, left) if inputs_first or "embedding_A" in factors else (left, right)
            product = deferred.derive(torch.ops.aten.linear.default, *operands)
            return weight + product if product.shape == weight.shape else product

        return add

    def merged(
        self, load: Callable[[dict[str, torch.Tensor]], Any], weights: dict[str, torch.Tensor], like: Any
    ) -> Any:
        """The model that `load` makes of `weights`, with the adapter in it. `like` is that model without values.

        A change goes to a module where the model has one of that name, so that it leaves a tied weight alone. Otherwise
        it goes to the checkpoint's tensor, which transformers then renames, fuses or leaves out with a tower.
        """
        own = _Names(name for name, _ in like.named_parameters(remove_duplicate=False))
        stored, weights, later = _Names(weights), dict(weights), []
        for name, change in self._changes():
            if path := own.find(name):
                later.append((path, change))
            elif key := stored.find(name):
                weights[key] = self._checked(name, weights[key], change(weights[key], False))
            else:
                raise InputError(f"{self.location} has {name}, which its base model lacks.", _MERGE_FIRST)
        model = load(weights)
        for path, change in later:
            owner, _, name = path.rpartition(".")
            module, weight = model.get_submodule(owner), model.get_parameter(path)
            merged = self._checked(path, weight, change(weight, isinstance(module, Conv1D)))
            setattr(module, name, torch.nn.Parameter(merged, requires_grad=False))
        return model

    def _checked(self, name: str, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        if after.shape != before.shape:
            raise InputError(
                f"{name} has the shape {list(after.shape)} in {self.location}, and {list(before.shape)} in its base.",
                f"Check base_model_name_or_path in {SETTINGS}. If tokens were added: {_MERGE_FIRST}",
            )
        return after


class _Names:
    """Finds a tensor whether or not a multimodal wrapper was around the decoder when the adapter was trained."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._bare: dict[str, list[str]] = {}
        for name in self._exact:
            self._bare.setdefault(_bare(name), []).append(name)

    def find(self, name: str) -> str | None:
        found = [name] if name in self._exact else self._bare.get(_bare(name), [])
        return found[0] if len(found) == 1 else None


def _bare(name: str) -> str:
    return re.sub(r"^((model|language_model|transformer)\.)+", "", name)
