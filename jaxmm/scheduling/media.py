"""Which rows of the device's feature pool hold each media item's encoder outputs."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Features:
    """An item's place in the pool. The runtime fills it piece by piece."""

    key: bytes
    rows: np.ndarray  # [features]
    users: int = 0
    done: int = 0  # pieces
    num_pieces: int | None = None

    @property
    def is_encoded(self) -> bool:
        return self.done == self.num_pieces


class MediaCache:
    """Items that no sequence holds stay until their rows are needed, the least recently used going first."""

    def __init__(self, num_rows: int) -> None:
        self._empty_rows = np.arange(num_rows, dtype=np.int32)
        self._items: dict[bytes, Features] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()
        self.num_free = num_rows  # empty, or of idle items
        self.hits = 0

    def hold(self, sizes: Mapping[bytes, int]) -> dict[bytes, Features] | None:
        """Give each item, by its key, so many rows. None if they do not all fit now."""
        needed = sum(size for key, size in sizes.items() if key in self._idle or key not in self._items)
        if needed > self.num_free:
            return None
        self.num_free -= needed
        for key in sizes:
            self.hits += key in self._items
            self._idle.pop(key, None)
        for key, size in sizes.items():
            if key not in self._items:
                while len(self._empty_rows) < size:
                    evicted = self._items.pop(self._idle.popitem(last=False)[0])
                    self._empty_rows = np.append(self._empty_rows, evicted.rows)
                self._items[key] = Features(key, self._empty_rows[:size].copy())
                self._empty_rows = self._empty_rows[size:]
            self._items[key].users += 1
        return {key: self._items[key] for key in sizes}

    def release(self, held: Iterable[Features]) -> None:
        for features in held:
            features.users -= 1
            if not features.users:
                self._idle[features.key] = None
                self.num_free += len(features.rows)
