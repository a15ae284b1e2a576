"""Checks a model and writes it in the converted format."""

import shutil
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

from convert.destination import check_destination, staged
from convert.weights import write_weights
from jaxmm.checkpoints import Tensors, files, locate, open_checkpoint, read_json
from jaxmm.checkpoints.converted import write_manifest
from jaxmm.errors import CheckpointError
from jaxmm.models.weights import check_checkpoint

_CAST_BLOCK_ELEMENTS = 1 << 20
_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}


def convert_model(
    source: str | Path,
    dest: Path,
    *,
    dtype: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] = lambda written_bytes, total_bytes: None,
) -> Tensors:
    """Writes `source` to the folder `dest`, and returns the tensors there. No `dtype` keeps the source's."""
    dest = dest.expanduser().resolve()
    check_destination(dest, overwrite=overwrite)  # Before a download that may be long.
    folder = locate(source, revision=revision)
    if any(dest.exists() and dest.samefile(path) for path in (folder, *folder.resolve().parents)):
        raise CheckpointError(f"{dest} holds the source, which is never replaced. Choose another folder.")
    if (folder / files.ADAPTER_CONFIG).exists():
        raise CheckpointError(
            f"{source} is a PEFT adapter, and only models are converted. Convert its base model, "
            "and give jaxmm the adapter as it is."
        )
    checkpoint = open_checkpoint(folder)
    check_checkpoint(checkpoint)
    settings_files = _find_settings_files(folder)
    tensors = checkpoint.tensors if dtype is None else _CastTensors(checkpoint.tensors, np.dtype(dtype))

    with staged(dest, overwrite=overwrite) as staging:
        _require_space(staging, dest, tensors)
        for name in settings_files:
            (staging / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, staging / name)  # Follows the Hub cache's links.
        records = write_weights(staging / files.ORBAX_FOLDER, tensors, on_progress)
        write_manifest(staging, settings_files, records)
        open_checkpoint(staging)  # An Orbax release that lays files out differently must fail here.
    return open_checkpoint(dest).tensors


def _find_settings_files(folder: Path) -> list[str]:
    """The files to copy, relative to `folder`. A broken one fails now and not when the result is used."""
    paths = []
    for pattern in files.SETTINGS_FILES:
        parent, _, name = pattern.rpartition("/")
        if (folder / parent).is_dir():
            # Unlike glob, this also finds a link whose target is gone.
            paths += [path for path in (folder / parent).iterdir() if path.match(name)]
    for path in paths:
        if path.suffix == ".json":
            read_json(path)
        else:
            files.read_bytes(path)
    names = [path.relative_to(folder).as_posix() for path in paths]
    if _VOCABULARY_FILES.isdisjoint(names):
        raise CheckpointError(f"{folder} has no tokenizer.json. Save the model's tokenizer there first.")
    return names


def _require_space(staging: Path, dest: Path, tensors: Tensors) -> None:
    needed = sum(map(tensors.nbytes, tensors.shapes))
    disk = shutil.disk_usage(staging)
    if disk.total and disk.free < needed:  # Some network file systems report zero for both.
        raise CheckpointError(f"{dest} needs {needed:,} bytes, and its disk has {disk.free:,} free.")


class _CastTensors(Tensors):
    """Floating-point tensors rounded to one dtype. Integer and boolean buffers keep theirs."""

    def __init__(self, source: Tensors, dtype: np.dtype) -> None:
        self._source = source
        self.shapes = source.shapes
        self.dtypes = {name: old if old.kind in "iub" else dtype for name, old in source.dtypes.items()}

    def read(self, name: str) -> np.ndarray:
        original, dtype = self._source.read(name), self.dtypes[name]
        if original.dtype == dtype:
            return original
        with np.errstate(over="ignore", invalid="ignore"):
            cast = original.astype(dtype)
        for start in range(0, cast.size, _CAST_BLOCK_ELEMENTS):  # In blocks, to keep the masks small.
            block = slice(start, start + _CAST_BLOCK_ELEMENTS)
            became_infinite = original.reshape(-1)[block][np.isinf(cast.reshape(-1)[block])]
            overflowed = became_infinite[np.isfinite(became_infinite)]
            if overflowed.size:
                raise CheckpointError(
                    f"Tensor {name} holds {float(overflowed[0]):g}, which overflows {dtype.name} (at most "
                    f"{float(ml_dtypes.finfo(dtype).max):g}). Choose another --dtype, or leave it out."
                )
        return cast
