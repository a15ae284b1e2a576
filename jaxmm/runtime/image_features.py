"""Running the tower in crop buckets, behind a cache keyed by pixels and by the adapter's tower weights."""

from collections import OrderedDict

import numpy as np

from jaxmm.inputs.prompt import ProcessedImage
from jaxmm.runtime.packing import buckets
from jaxmm.runtime.programs import Programs
from jaxmm.scheduling.sequence import NO_SLOT, Sequence

CACHE_BYTES = 512 * 2**20


class ImageFeatures:
    """Features stay on the host, so they never compete with the KV pool or hold up admission."""

    def __init__(self, programs: Programs, max_crops: int) -> None:
        self._programs = programs
        self._cache: OrderedDict[tuple[bytes, bytes | None], np.ndarray] = OrderedDict()
        self._cached_bytes = 0
        self.buckets = buckets(1, max_crops) if max_crops else []
        self.encoded = self.hits = 0

    def get(self, image: ProcessedImage, sequence: Sequence) -> np.ndarray:
        """[features, hidden] under the sequence's adapter, which must be in its slot."""
        tower_key = sequence.adapter.tower_key if sequence.adapter else None
        key = (image.key, tower_key)
        if key in self._cache:
            self._cache.move_to_end(key)
            self.hits += 1
            return self._cache[key]
        features = self._encode(image.pixels, sequence.slot if tower_key else NO_SLOT)
        self.encoded += 1
        # Evicting first keeps even an outsize image for its sequence's next chunk.
        while self._cache and self._cached_bytes + features.nbytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache[key] = features
        self._cached_bytes += features.nbytes
        return features

    def _encode(self, pixels: np.ndarray, slot: int) -> np.ndarray:
        # The buckets include 1, so any number of crops splits into full ones and none is padded.
        pieces = []
        while len(pixels):
            crops = max(bucket for bucket in self.buckets if bucket <= len(pixels))
            pieces.append(self._programs.tower(pixels[:crops], slot))
            pixels = pixels[crops:]
        features = np.concatenate([np.asarray(piece) for piece in pieces])
        return features.reshape(-1, features.shape[-1])
