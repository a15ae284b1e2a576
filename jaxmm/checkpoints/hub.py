"""Turns what a user names, a folder or a Hub id, into a local folder."""

import difflib
import functools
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

from jaxmm.checkpoints import files, quantised
from jaxmm.errors import CheckpointError

logger = logging.getLogger(__name__)

_NAME = r"\w[\w.-]*"
_HUB_ID = re.compile(rf"(?P<repository>(?:{_NAME}/)?{_NAME})(?P<subfolder>(?:/[^./\\][^/\\]*)*)/?", re.ASCII)
_HUB_ADDRESS = re.compile(r"https?://(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)(?:/tree/[^/]+(/[^?#]+))?")
_PROGRESS_DELAY_SECONDS = 1.0
_CONFIGS = (files.CONFIG, files.ADAPTER_CONFIG)
# Whole names, so that code and other copies of the weights (onnx/, original/, consolidated.*) stay behind.
_FIRST_DOWNLOAD = (*files.SETTINGS_FILES, files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS, files.MANIFEST)


def locate(source: str | os.PathLike[str], *, revision: str | None = None) -> Path:
    """The folder of a model or an adapter: `source` itself if it is one, else its download from the Hub.

    Only a string can be a Hub id, "owner/repository" or "owner/repository/sub/folder". `revision` is a
    branch, tag or commit; as in transformers, a local folder ignores it.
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
        raise CheckpointError(
            f"{name} is a web address. Give the Hub id instead: {address[1]}{address[2] or ''}"
        )
    hub_id = _HUB_ID.fullmatch(name) if isinstance(source, str) else None
    # A longer path that starts with local folders is mistyped, and nothing for the Hub to hear of.
    if not hub_id or (hub_id["subfolder"] and os.path.isdir(hub_id["repository"])):
        raise CheckpointError(f"There is no folder {name}.{_suggest_folder(path)}")
    return _fetch(_HubFolder(hub_id["repository"], hub_id["subfolder"].lstrip("/"), revision))


class _HubFolder:
    """A folder of a Hub repository, downloaded a few files at a time."""

    def __init__(self, repository: str, subfolder: str, revision: str | None) -> None:
        self._repository, self._revision = repository, revision
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.name = f"{repository}/{subfolder}".removesuffix("/")

    def download(self, patterns: Sequence[str]) -> Path:
        """Adds the files that match to the local copy, and returns it. With no match it may not exist."""
        try:
            if not self._was_downloaded():
                logger.info("Fetching %s from the Hugging Face Hub", self.name)
            snapshot = huggingface_hub.snapshot_download(
                self._repository,
                revision=self._revision,
                allow_patterns=[glob.escape(self._prefix) + pattern for pattern in patterns],
                tqdm_class=_DelayedProgress,
            )
        except Exception as error:  # The HTTP and Xet clients' errors share no base class.
            raise CheckpointError(_explain(error, self.name, self._repository, self._revision)) from error
        # A snapshot is named after its commit. Asking for that keeps all downloads on the same one.
        self._revision = Path(snapshot).name
        return Path(snapshot, self._prefix)

    def _was_downloaded(self) -> bool:
        find = functools.partial(huggingface_hub.try_to_load_from_cache, revision=self._revision)
        return any(isinstance(find(self._repository, self._prefix + name), str) for name in _CONFIGS)


def _fetch(remote: _HubFolder) -> Path:
    """Downloads the settings, then the one copy of the weights that will be read."""
    folder = remote.download(_FIRST_DOWNLOAD)
    if (folder / files.MANIFEST).exists():
        return remote.download([f"{files.ORBAX_FOLDER}/*"])
    if (folder / files.ADAPTER_CONFIG).exists():
        has_weights = (folder / files.ADAPTER_WEIGHTS).exists()
        return folder if has_weights else remote.download([files.ADAPTER_TORCH_WEIGHTS])
    if not (folder / files.CONFIG).exists():
        remote.download([f"*/{name}" for name in _CONFIGS])
        hint = files.nested_hint(folder, remote.name)
        raise CheckpointError(f"On the Hub, {remote.name} has no {' or '.join(_CONFIGS)}.{hint}")
    if quantised.quantisation_key(files.read_json(folder / files.CONFIG)):
        return folder  # Opening it is an error, which need not wait for the weights.
    for single, index in (
        (files.WEIGHTS, files.WEIGHTS_INDEX),
        (files.TORCH_WEIGHTS, files.TORCH_WEIGHTS_INDEX),
    ):
        remote.download([single, index])
        if (folder / single).exists():
            break
        if (folder / index).exists():
            return remote.download(
                sorted(map(glob.escape, set(files.read_weight_map(folder / index).values())))
            )
    return folder


class _DelayedProgress(tqdm):
    """Stays hidden for a moment, so that a model that is already cached shows no bars."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "delay": _PROGRESS_DELAY_SECONDS, "leave": False})

    def refresh(self, *args: Any, **options: Any) -> None:
        # The Hub client also redraws bars itself, which tqdm's own delay does not cover.
        if self.format_dict["elapsed"] >= _PROGRESS_DELAY_SECONDS:
            super().refresh(*args, **options)


def _explain(error: Exception, name: str, repository: str, revision: str | None) -> str:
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
    return f"There is no folder {name}, and {cause}.{_suggest_folder(Path(name))}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _suggest_folder(missing: Path) -> str:
    try:
        siblings = [path.name for path in missing.parent.iterdir() if path.is_dir()]
    except (OSError, ValueError):
        return ""
    close = difflib.get_close_matches(missing.name, siblings, n=1, cutoff=0.8)
    return f" Did you mean {missing.parent / close[0]}?" if close else ""
