"""Opens a model folder, whichever format its weights are in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmm.checkpoints import files
from jaxmm.checkpoints.converted import open_converted
from jaxmm.checkpoints.safetensors_files import open_safetensors, open_shards
from jaxmm.checkpoints.tensors import Tensors
from jaxmm.errors import CheckpointError


@dataclass(frozen=True)
class Checkpoint:
    """A model on disk. `folder` holds its tokenizer and processor files under their Hugging Face names."""

    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tensors: Tensors


def open_checkpoint(folder: Path) -> Checkpoint:
    """Opens a Hugging Face folder or a converted one. Reads settings and headers, but no tensor data."""
    if (
        os.path.lexists(folder / files.MANIFEST)
        or (folder / files.ORBAX_FOLDER / "orbax.checkpoint").exists()
    ):
        # The manifest comes first, since a newer version may keep its config elsewhere.
        tensors = open_converted(folder)
        config = _read_config(folder)
    else:
        config = _read_config(folder)
        _reject_quantised(folder, config)
        tensors = _open_hugging_face_weights(folder)
    generation_file = folder / files.GENERATION_CONFIG
    generation_config = files.read_json(generation_file) if os.path.lexists(generation_file) else {}
    return Checkpoint(folder, config, generation_config, tensors)


def _read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise CheckpointError(f"There is no folder {folder}.")
    if os.path.lexists(folder / files.CONFIG):
        return files.read_json(folder / files.CONFIG)
    if (folder / files.ADAPTER_CONFIG).exists():
        raise CheckpointError(f"{folder} is a PEFT adapter, not a model: it has no {files.CONFIG}.")
    # A training run's output folder and a Hub cache entry both keep the model further down.
    nested = sorted([*folder.glob(f"*/{files.CONFIG}"), *folder.glob(f"snapshots/*/{files.CONFIG}")])
    hint = f" Did you mean {nested[-1].parent}?" if nested else ""
    raise CheckpointError(f"{folder} is not a model folder: it has no {files.CONFIG}.{hint}")


def _reject_quantised(folder: Path, config: dict[str, Any]) -> None:
    for section in (config, config.get("text_config")):
        for key in ("quantization_config", "quantization"):  # MLX writes the second.
            if isinstance(section, dict) and section.get(key):
                raise CheckpointError(
                    f"{folder} is quantised ({files.CONFIG} has {key}), which is not supported. "
                    "Use the model's float32, float16 or bfloat16 weights."
                )


def _open_hugging_face_weights(folder: Path) -> Tensors:
    # As in transformers, a single file wins over an index.
    if os.path.lexists(folder / files.WEIGHTS):
        return open_safetensors([folder / files.WEIGHTS])
    if os.path.lexists(folder / files.WEIGHTS_INDEX):
        return open_shards(folder / files.WEIGHTS_INDEX)
    if any(folder.glob("model-*-of-*.safetensors")):
        raise CheckpointError(f"{folder} has shards, but {files.WEIGHTS_INDEX} is missing.")
    others = sorted(
        path.name for glob in ("pytorch_model*.bin", "*.pth", "*.gguf") for path in folder.glob(glob)
    )
    found = f", only {others[0]}" if others else ""
    raise CheckpointError(
        f"{folder} has no {files.WEIGHTS} or {files.WEIGHTS_INDEX}{found}. Only safetensors weights are "
        "read: transformers' from_pretrained and save_pretrained rewrite .bin weights as safetensors."
    )
