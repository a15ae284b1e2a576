"""What every weight format offers its readers."""

import math
from abc import ABC, abstractmethod

import numpy as np


class Tensors(ABC):
    """Named tensors on disk. Shapes and dtypes are known without reading any data."""

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, np.dtype]

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A fresh copy of one tensor, in its stored dtype. Safe to call from several threads."""

    def nbytes(self, name: str) -> int:
        """The size of what `read` returns."""
        return math.prod(self.shapes[name]) * self.dtypes[name].itemsize
