"""Opens a PEFT adapter's folder, whichever format its weights are in."""

import os
from pathlib import Path
from typing import Any

from jaxmm.checkpoints import files
from jaxmm.checkpoints.converted import ADAPTER_FORMAT, open_converted
from jaxmm.checkpoints.safetensors_files import open_safetensors_file
from jaxmm.checkpoints.tensors import Tensors
from jaxmm.checkpoints.torch_files import open_torch_file
from jaxmm.errors import CheckpointError


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """An adapter's settings. In a training run's output folder, the error names the checkpoints."""
    if not os.path.lexists(folder / files.ADAPTER_CONFIG):
        raise CheckpointError(f"There is no {files.ADAPTER_CONFIG} in {folder}.{files.nested_hint(folder)}")
    return files.read_json(folder / files.ADAPTER_CONFIG)


def adapter_weight_files(folder: Path) -> list[Path]:
    """The files that change when an adapter's weights do. A manifest stands for its checksummed tensors."""
    for name in (files.MANIFEST, files.ADAPTER_WEIGHTS, files.ADAPTER_TORCH_WEIGHTS):  # PEFT's order.
        if os.path.lexists(folder / name):
            return [folder / name]
    hint = files.nested_hint(folder)
    raise CheckpointError(f"{folder} has no {files.ADAPTER_WEIGHTS} or {files.ADAPTER_TORCH_WEIGHTS}.{hint}")


def open_adapter_tensors(folder: Path) -> Tensors:
    """An adapter's tensors, under the keys and in the dtypes that PEFT saved. Reads only headers."""
    [path] = adapter_weight_files(folder)
    if path.name == files.MANIFEST:
        return open_converted(folder, ADAPTER_FORMAT)
    return open_safetensors_file(path) if path.name == files.ADAPTER_WEIGHTS else open_torch_file(path)
