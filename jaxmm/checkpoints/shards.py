"""Weights that are split over several files, with an index."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxmm.checkpoints.files import read_weight_map
from jaxmm.checkpoints.tensors import Tensors
from jaxmm.errors import CheckpointError


class Shards(Tensors):
    """The tensors of several files together."""

    def __init__(self, files: dict[Path, Tensors]) -> None:
        self._files = files
        self.paths: dict[str, Path] = {}
        for path, tensors in files.items():
            for name in tensors.shapes:
                if self.paths.setdefault(name, path) != path:
                    raise CheckpointError(f"Tensor {name} is in both {self.paths[name]} and {path}.")
        self.shapes = {name: shape for file in files.values() for name, shape in file.shapes.items()}
        self.dtypes = {name: dtype for file in files.values() for name, dtype in file.dtypes.items()}

    def read(self, name: str) -> np.ndarray:
        return self._files[self.paths[name]].read(name)


def open_shards(index: Path, open_file: Callable[[Path], Tensors]) -> Tensors:
    """The tensors of the shards that `index` lists, which must be exactly where it says."""
    listed = {name: index.parent / shard for name, shard in read_weight_map(index).items()}
    shards = Shards({path: open_file(path) for path in sorted(set(listed.values()))})
    for name, path in listed.items():
        if shards.paths.get(name) != path:
            raise CheckpointError(f"{index} puts tensor {name} in {path.name}, which does not hold it.")
    for name, path in shards.paths.items():
        if name not in listed:
            raise CheckpointError(f"{index} does not list tensor {name}, which {path.name} holds.")
    return shards
