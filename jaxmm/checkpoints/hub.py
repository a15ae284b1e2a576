"""Turns what a user names, a folder or a Hub id, into a local folder."""

import difflib
import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from jaxmm.checkpoints import files
from jaxmm.errors import CheckpointError

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_ADDRESS = re.compile(r"https?://(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)")
_PROGRESS_DELAY_SECONDS = 1.0
# Whole names, so that code and other copies of the weights (onnx/, original/, consolidated.*) stay behind.
_FIRST_DOWNLOAD = (
    *files.SETTINGS_FILES,
    files.WEIGHTS,
    files.WEIGHTS_INDEX,
    files.ADAPTER_CONFIG,
    files.ADAPTER_WEIGHTS,
    files.MANIFEST,
)


def locate(source: str | os.PathLike[str], *, revision: str | None = None) -> Path:
    """The folder of a model or an adapter: `source` itself if it is one, else its download from the Hub.

    Only a string can be a Hub id. `revision` is a branch, tag or commit; as in transformers, a local
    folder ignores it.
    """
    name = os.fspath(source)
    if not name:
        raise CheckpointError("Expected a folder or a Hub id, but got an empty name.")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file. Give the folder that holds the config and the weights.")
    if address := _HUB_ADDRESS.match(name):
        raise CheckpointError(f"{name} is a web address. Give the Hub id instead: {address[1]}")
    if not (isinstance(source, str) and _HUB_ID.fullmatch(name)):
        raise CheckpointError(f"There is no folder {name}.{_suggest_folder(path)}")

    folder = _download(name, revision, _FIRST_DOWNLOAD)
    if (folder / files.MANIFEST).exists():
        remaining = [f"{files.ORBAX_FOLDER}/*"]
    elif (folder / files.WEIGHTS_INDEX).exists() and not (folder / files.WEIGHTS).exists():
        shards = set(files.read_weight_map(folder / files.WEIGHTS_INDEX).values())
        remaining = sorted(glob.escape(shard) for shard in shards)
    else:
        return folder
    # A snapshot is named after its commit. Asking for that keeps both downloads on the same one.
    return _download(name, folder.name, remaining)


class _DelayedProgress(tqdm):
    """Stays hidden for a moment, so that a model that is already cached shows no bars."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "delay": _PROGRESS_DELAY_SECONDS, "leave": False})

    def refresh(self, *args: Any, **options: Any) -> None:
        # The Hub client also redraws bars itself, which tqdm's own delay does not cover.
        if self.format_dict["elapsed"] >= _PROGRESS_DELAY_SECONDS:
            super().refresh(*args, **options)


def _download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        if not _was_downloaded(repository, revision):
            logger.info("Fetching %s from the Hugging Face Hub", repository)
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns), tqdm_class=_DelayedProgress
        )
    except Exception as error:  # The HTTP and Xet clients' errors share no base class.
        raise CheckpointError(_explain(error, repository, revision)) from error
    if not os.path.isdir(folder):  # Nothing matched.
        raise CheckpointError(
            f"The Hub repository {repository} has no {files.CONFIG} or {files.ADAPTER_CONFIG} at its root."
        )
    return Path(folder)


def _was_downloaded(repository: str, revision: str | None) -> bool:
    return any(
        isinstance(huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str)
        for name in (files.CONFIG, files.ADAPTER_CONFIG)
    )


def _explain(error: Exception, repository: str, revision: str | None) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return f"{repository} is gated. Accept its terms on its Hub page, then log in with `hf auth login`."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"The Hub repository {repository} has no revision {revision or 'main'!r}."

    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        cause = "the Hub has no such repository (for a private one, log in with `hf auth login`)"
    elif isinstance(error, hub_errors.LocalEntryNotFoundError):
        cause = f"it is not fully cached and cannot be downloaded ({_first_line(error.__cause__ or error)})"
    else:
        cause = f"downloading it from the Hub failed ({_first_line(error)})"
    # A mistyped relative path looks just like a Hub id, so the message covers both.
    return f"There is no folder {repository}, and {cause}.{_suggest_folder(Path(repository))}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _suggest_folder(missing: Path) -> str:
    try:
        siblings = [path.name for path in missing.parent.iterdir() if path.is_dir()]
    except (OSError, ValueError):
        return ""
    close = difflib.get_close_matches(missing.name, siblings, n=1, cutoff=0.8)
    return f" Did you mean {missing.parent / close[0]}?" if close else ""
