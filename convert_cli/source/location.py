"""Where a model's files are: a folder of the user's, or a snapshot in the Hub's cache."""

import errno
import glob
import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from convert_cli.errors import InputError
from convert_cli.progress import Progress
from convert_cli.textfile import is_folder

# What describes a model and its tokenizer: small enough to fetch before anything has been checked.
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "README.md"]
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


@dataclass(frozen=True)
class Location:
    folder: Path
    # Both are None for a folder of the user's.
    hub_id: str | None = None
    revision: str | None = None
    # The path of `folder` from the top of the Hub repository, or from the folder that the user named.
    subfolder: str | None = None

    @property
    def name(self) -> str:
        """What packages and reports call the model. It is never a path."""
        return self.hub_id or self.folder.resolve().name

    def __str__(self) -> str:
        return "/".join(filter(None, (self.hub_id, self.subfolder))) if self.hub_id else str(self.folder)

    def parent(self, with_code: bool, progress: Progress) -> "Location":
        if not self.hub_id:
            return Location(self.folder.resolve().parent)
        return locate(self.hub_id, self.revision, with_code, progress, posixpath.dirname(self.subfolder or "") or None)

    def inside(self, path: PurePosixPath) -> "Location":
        subfolder = str(PurePosixPath(self.subfolder or "", path)) if path.parts else self.subfolder
        return replace(self, folder=self.folder / path, subfolder=subfolder)

    def find(self, name: str, progress: Progress) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.hub_id is None:
            return None
        with _explained(self.hub_id, self.revision):
            try:
                bar = _bar(f"Downloading {name}", progress)
                return Path(
                    hf_hub_download(self.hub_id, name, subfolder=self.subfolder, revision=self.revision, tqdm_class=bar)
                )
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError:
                if any(self.folder.glob("pytorch_model*.bin")):
                    return None
                raise


def locate(
    model: str, revision: str | None, with_code: bool, progress: Progress, subfolder: str | None = None
) -> Location:
    if is_folder(model):
        if revision:
            raise InputError(f"{model} is a folder, which has no revisions.", "Leave out --revision.")
        top, hub_id = Path(model), None
    else:
        top, hub_id = _snapshot(model, revision, with_code, subfolder, progress), model
    if not (top / (subfolder or "")).is_dir():
        raise InputError(f"{model} has no folder {subfolder} with a model in it.", "Check --subfolder.")
    return Location(top / (subfolder or ""), hub_id, hub_id and top.name, subfolder)


def _snapshot(model: str, revision: str | None, with_code: bool, subfolder: str | None, progress: Progress) -> Path:
    progress(f"Finding {model}")
    inside = glob.escape(f"{subfolder}/" if subfolder else "")
    kinds = _DESCRIPTIONS + ["*.py"] * with_code
    download = partial(
        snapshot_download,
        model,
        revision=revision,
        allow_patterns=[inside + kind for kind in kinds],
        # Named chat templates lie in a folder of their own, and so do sentence-transformers' modules, as in 1_Pooling.
        ignore_patterns=[
            f"{inside}{folder}/{kind}" for kind in kinds if kind != "*.jinja" for folder in ("[!0-9]*", "?[!_]*")
        ],
        tqdm_class=_bar(f"Finding {model}", progress),
    )
    with _explained(model, revision):
        try:
            try:
                return Path(download())
            except OSError as error:
                if error.errno not in _UNWRITABLE:
                    raise
                # A cache that is shared or built into an image is often read-only, and may hold the model already.
                with suppress(errors.LocalEntryNotFoundError):
                    return Path(download(local_files_only=True))
                raise
        except errors.IncompleteSnapshotError as error:
            # Offline, after a download that left out some small file. Whatever is really missing is named later.
            return Path(error.snapshot_path)


def _bar(stage: str, progress: Progress) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False, "name": None})

        def display(self, *args: Any, **kwargs: Any) -> None:
            progress(stage, self.n, self.total or None)

    return Bar


@contextmanager
def _explained(hub_id: str, revision: str | None) -> Iterator[None]:
    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{hub_id} is a gated model.", f"Accept its terms at https://huggingface.co/{hub_id}, then {log_in}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{hub_id} has no revision {revision}.", "Give a branch, a tag or a commit.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{hub_id} is neither a folder nor a model on the Hugging Face Hub.",
            f"Check the spelling. For a private model, {log_in}.",
        ) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError) as error:
        response = getattr(error.__cause__ or error, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise InputError(
                f"The Hugging Face Hub refused {hub_id} (HTTP {response.status_code}).",
                f"Check the spelling. For a gated or private model, get access at https://huggingface.co/{hub_id}, "
                f"then {log_in}.",
            ) from error
        raise InputError(
            f"{hub_id} is not in the cache, and the Hugging Face Hub cannot be reached.",
            "Check the connection and HF_HUB_OFFLINE, or give a folder that holds the model.",
        ) from error
    except OSError as error:
        if error.errno not in (*_UNWRITABLE, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR):
            raise
        raise InputError(
            f"{hub_id} cannot be downloaded into the cache {constants.HF_HUB_CACHE}: {error.strerror}.",
            "Set HF_HUB_CACHE to a folder that you can write to and that has room.",
        ) from error
