"""Running the tower in buckets, behind a cache keyed by pixels and by the adapter's tower weights."""

from collections import OrderedDict, defaultdict

import numpy as np

from jaxmm.inputs.prompt import ProcessedImage
from jaxmm.models.tower import Tower, TowerInputs
from jaxmm.runtime.parameters import Flat
from jaxmm.runtime.programs import Call, Programs
from jaxmm.runtime.slots import AdapterSlots
from jaxmm.runtime.step import run_tower
from jaxmm.scheduling.sequence import NO_SLOT, Sequence

CACHE_BYTES = 512 * 2**20

Key = tuple[bytes, bytes | None]


class ImageFeatures:
    """Features stay on the host, so they never compete with the KV pool or hold up admission."""

    def __init__(
        self,
        tower: Tower,
        weights: Flat,
        programs: Programs,
        slots: AdapterSlots,
        buckets: list[int],
        devices: int,
    ) -> None:
        self.tower = tower
        self._weights, self._programs, self._slots = weights, programs, slots
        self._buckets, self._devices = buckets, devices
        self._cache: OrderedDict[Key, np.ndarray] = OrderedDict()
        self._cached_bytes = 0
        self.encoded = self.hits = 0

    def warmup(self) -> None:
        for bucket in self._buckets:
            self._programs.compile(*self._call([self.tower.blank_inputs(bucket)], NO_SLOT))

    def get(self, wanted: list[tuple[ProcessedImage, Sequence]]) -> list[np.ndarray]:
        """Each image's [features, hidden] under its sequence's adapter, which must be in its slot."""
        keys = [(image.key, each.adapter.tower_key if each.adapter else None) for image, each in wanted]
        missing = {
            key: (image, sequence.slot if key[1] else NO_SLOT)
            for key, (image, sequence) in zip(keys, wanted, strict=True)
            if key not in self._cache
        }
        for key, features in self._encode(missing).items():
            self._cache[key] = features
            self._cached_bytes += features.nbytes
        self.encoded += len(missing)
        self.hits += len(keys) - len(missing)
        for key in keys:
            self._cache.move_to_end(key)
        # This step's images stay for their sequences' next chunks, however large they are.
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > len(set(keys)):
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return [self._cache[key] for key in keys]

    def _encode(self, images: dict[Key, tuple[ProcessedImage, int]]) -> dict[Key, np.ndarray]:
        """Calls of one bucket and adapter run side by side, one on each device."""
        calls = {
            key: list(self.tower.calls(image, self._buckets, self._devices))
            for key, (image, _) in images.items()
        }
        alike = defaultdict(list)
        for key, (_, slot) in images.items():
            for inputs in calls[key]:
                alike[slot, len(inputs["pixels"])].append(inputs)
        outputs: dict[int, np.ndarray] = {}
        for (slot, _), group in alike.items():
            for first in range(0, len(group), self._devices):
                together = group[first : first + self._devices]
                _, features = self._programs.run(*self._call(together, slot))
                outputs |= zip(map(id, together), np.split(np.asarray(features), self._devices), strict=False)
        return {
            key: self.tower.join(image, [outputs[id(inputs)] for inputs in calls[key]])
            for key, (image, _) in images.items()
        }

    def _call(self, calls: list[TowerInputs], slot: int) -> tuple[tuple[str, str], Call]:
        bucket = len(calls[0]["pixels"])
        calls = calls + calls[:1] * (self._devices - len(calls))
        inputs = {name: np.concatenate([each[name] for each in calls]) for name in calls[0]}
        weights = (
            self._weights if slot == NO_SLOT else self._weights.replacing(self._slots.tenants[slot].tower)
        )
        call = Call(run_tower, weights, self._slots.banks["tower"], None, np.array(slot, np.int32), (inputs,))
        return ("tower", f"{bucket} {self.tower.unit}"), call
