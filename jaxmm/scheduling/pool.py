"""Reference-counted places whose content outlives their last user: KV pages and adapter slots."""

from collections import OrderedDict


class Pool:
    """Places 0..size-1. A released place keeps its key until it is the least recently used and is taken."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._free = OrderedDict.fromkeys(range(size))
        self._place_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def is_free(self, place: int) -> bool:
        return place in self._free

    def find(self, key: bytes) -> int | None:
        return self._place_of.get(key)

    def share(self, place: int) -> None:
        """Become one more user of a place that `find` returned."""
        self._free.pop(place, None)
        self._users[place] += 1

    def take(self) -> int:
        """Become the only user of a free place, forgetting what it held."""
        place, _ = self._free.popitem(last=False)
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
            self._free[place] = None
            if place not in self._key_of:
                # Nothing here can be found again, so it goes before any place that can.
                self._free.move_to_end(place, last=False)
