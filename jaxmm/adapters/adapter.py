"""The canonical form of an adapter: what it adds to each of our projections, and a hash of that."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class LowRank(NamedTuple):
    a: np.ndarray  # [rank, in] float32
    b: np.ndarray  # [out, rank] float32, with LoRA's scale folded in


# A linear layer's path, and the index of one of the parts that it fuses.
Target = tuple[str, int]


def in_tower(path: str) -> bool:
    return path.startswith("tower.")


class Adapter:
    """Caches know an adapter by `key`, or by `tower_key` (None if it leaves the tower alone)."""

    def __init__(self, updates: Mapping[Target, LowRank]) -> None:
        self.updates = dict(sorted(updates.items()))
        tower, decoder = hashlib.sha256(), hashlib.sha256()
        for (path, part), (a, b) in self.updates.items():
            digest = tower if in_tower(path) else decoder
            digest.update(repr((path, part, a.shape, b.shape)).encode() + a.tobytes() + b.tobytes())
        self.key = hashlib.sha256(tower.digest() + decoder.digest()).digest()
        self.tower_key = tower.digest() if any(in_tower(path) for path, _ in self.updates) else None

    @property
    def rank(self) -> int:
        return max(len(update.a) for update in self.updates.values())
