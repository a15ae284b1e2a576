"""Turns what a user names, a folder or a Hub id, into a local folder."""

import difflib
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from jaxmm.checkpoints import files
from jaxmm.errors import CheckpointError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_ADDRESS = re.compile(r"https?://(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)")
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


def _download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(patterns))
        )
    except Exception as error:  # The HTTP and Xet clients' errors share no base class.
        raise CheckpointError(_explain(error, repository, revision)) from error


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
