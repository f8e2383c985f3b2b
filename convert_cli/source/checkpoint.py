"""Finds a folder's weight files, and lists their tensors without reading them."""

import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from convert_cli.errors import InputError
from convert_cli.source.deferred import Deferred, Stored

# In transformers' order of preference. Each may instead be an index of shards.
_NAMES = ("model.safetensors", "pytorch_model.bin")
_COPY_AGAIN = "Download or copy it again."


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.", _COPY_AGAIN) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.", _COPY_AGAIN)
    return content


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise InputError(f"{path} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in that folder.")


def weight_files(folder: Path, find: Callable[[str], Path | None]) -> list[Path]:
    """`find` gives the path of one of the model's files, fetching it if need be, or None if there is no such file."""
    for name in _NAMES:
        index = folder / f"{name}.index.json"
        if (folder / name).is_file() or not index.is_file():
            if file := find(name):
                return [file]
            continue
        shards = sorted(set(read_json(index).get("weight_map", {}).values()))
        files = {shard: find(shard) for shard in shards}
        if absent := [shard for shard, file in files.items() if file is None]:
            raise InputError(f"{index} lists {absent[0]}, which is not there.", _COPY_AGAIN)
        return [file for file in files.values() if file]
    return []


def tensors(files: list[Path]) -> dict[str, torch.Tensor]:
    """Floating-point tensors appear as fp32, whatever they are stored as."""
    found: dict[str, torch.Tensor] = {}
    for file in files:
        refuse_lfs_pointer(file)
        found |= _safetensors(file) if file.suffix == ".safetensors" else _pickled(file)
    return found


def is_float8(tensor: torch.Tensor) -> bool:
    """Of a tensor that `tensors` gave: how it is stored."""
    stored = getattr(getattr(tensor, "recipe", None), "dtype", tensor.dtype)
    return stored.is_floating_point and stored.itemsize == 1


def _deferred(recipe: Stored | torch.Tensor, shape: Any) -> Deferred:
    return Deferred(recipe, shape, torch.float32 if recipe.dtype.is_floating_point else recipe.dtype)


def _safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        # The library checks the file, and does not tell where in it the tensors lie.
        with safetensors.safe_open(path, "pt", backend="pread"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged ({error}).", _COPY_AGAIN) from error
    if (header.pop("__metadata__", None) or {}).get("format") == "mlx":
        raise InputError(f"{path} is in MLX's format.", "Convert the transformers model that it was made from.")
    return {
        name: _deferred(
            Stored(path, start + entry["data_offsets"][0], safetensors.torch._getdtype(entry["dtype"])), entry["shape"]
        )
        for name, entry in header.items()
    }


def _pickled(path: Path) -> dict[str, torch.Tensor]:
    try:
        # Only torch's zip format tells where each tensor lies. The one before it is read whole.
        loaded = torch.load(path, "meta" if zipfile.is_zipfile(path) else "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds something other than weights, and loading it could run code.",
            "Use a checkpoint in safetensors format.",
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{path} is cut short or damaged.", _COPY_AGAIN) from error
    if not isinstance(loaded, dict):
        raise InputError(f"{path} is not a dictionary of weights.", "Save the model with `save_pretrained`.")
    return {name: _located(path, value) for name, value in loaded.items() if isinstance(value, torch.Tensor)}


def _located(path: Path, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return _deferred(tensor, tensor.shape)
    storage, size = tensor.untyped_storage(), tensor.dtype.itemsize
    start: int = storage._checkpoint_offset  # type: ignore[assignment]
    if tensor.is_contiguous():
        return _deferred(Stored(path, start + int(tensor.storage_offset()) * size, tensor.dtype), tensor.shape)
    flat = _deferred(Stored(path, start, tensor.dtype), [storage.nbytes() // size])
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
