"""Reference-counted places whose content outlives their last user: KV pages, adapter slots and rows."""

import sys
from collections import OrderedDict


class Pool:
    """Places 0..size-1. A released place keeps its key until it is the least recently used and is taken.

    Places that were never used come first, unless more than `max_idle` released ones are waiting.
    """

    def __init__(self, size: int, max_idle: int = sys.maxsize) -> None:
        self.size, self._max_idle = size, max_idle
        self._users: list[int] = []  # of each place that was ever used
        self._released: OrderedDict[int, None] = OrderedDict()
        self._place_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._released) + self.size - len(self._users)

    def is_free(self, place: int) -> bool:
        return place in self._released

    def find(self, key: bytes) -> int | None:
        return self._place_of.get(key)

    def hold(self, place: int) -> None:
        """Become one more user of a place that `find` returned."""
        self._released.pop(place, None)
        self._users[place] += 1

    def take(self) -> int:
        """Become the only user of a free place, forgetting what it held."""
        worth_keeping = not self._released or next(iter(self._released)) in self._key_of
        if worth_keeping and len(self._users) < self.size and len(self._released) <= self._max_idle:
            self._users.append(1)
            return len(self._users) - 1
        place, _ = self._released.popitem(last=False)
        if place in self._key_of:
            del self._place_of[self._key_of.pop(place)]
        self._users[place] = 1
        return place

    def publish(self, place: int, key: bytes) -> None:
        """Let `find` return this place, unless another already holds the same content."""
        if self._place_of.setdefault(key, place) == place:
            self._key_of[place] = key

    def release(self, place: int) -> None:
        self._users[place] -= 1
        if self._users[place] == 0:
            self._released[place] = None
            if place not in self._key_of:
                # Nothing here can be found again, so it goes before any place that can.
                self._released.move_to_end(place, last=False)
