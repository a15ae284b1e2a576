"""Running the tower, which writes media items' features to a pool on the device."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxmm.runtime.packing import as_words, padded
from jaxmm.runtime.programs import Programs
from jaxmm.runtime.shapes import Program, Shapes
from jaxmm.runtime.slots import AdapterSlots
from jaxmm.runtime.traced import OUT_OF_BOUNDS
from jaxmm.scheduling.sequence import NO_SLOT, Sequence


class Encoder:
    def __init__(self, shapes: Shapes, programs: Programs, slots: AdapterSlots) -> None:
        self._shapes, self._programs, self._slots = shapes, programs, slots
        self._tower: Any = shapes.model.tower
        self.pool: Any = None  # [rows, outputs, hidden]
        self.encoded = 0

    def encode(self, sequences: Iterable[Sequence], *, one_call: bool = False) -> None:
        """Encode what these sequences hold and lack. Pieces under one adapter share calls."""
        queues: dict[tuple[int, tuple[int, ...]], deque[Any]] = defaultdict(deque)
        items = {
            features: (span.image, each.slot if each.adapter and each.adapter.tower_key else NO_SLOT)
            for each in sequences
            for span in (each.images if each.features else ())
            if (features := each.features.get(each.media_key(span))) and not features.is_encoded
        }
        for features, (image, slot) in items.items():
            pieces, sizes = (
                self._tower.pieces(image),
                self._tower.buckets_for(image, self._shapes.plan.tower_buckets),
            )
            rows = padded([], len(pieces) * self._tower.num_features(sizes[0]), OUT_OF_BOUNDS)
            rows[slice(image.num_features) if image.feature_order is None else image.feature_order] = (
                features.rows
            )
            for index in range(features.pieces_done, len(pieces)):
                work = (features, len(pieces), pieces[index], rows.reshape(len(pieces), -1)[index])
                queues[slot, tuple(sizes)].append(work)
        devices = self._shapes.sharding.size
        for (slot, sizes), queue in queues.items():
            while queue:
                # The first size takes one piece, so a call is padded only to give every device one.
                bucket = max(size for size in sizes if size // sizes[0] <= max(1, len(queue) // devices))
                count = bucket // sizes[0] * devices
                self._call(slot, bucket, [queue.popleft() for _ in range(min(count, len(queue)))], count)
                if one_call:
                    return

    def _call(self, slot: int, bucket: int, work: list[Any], count: int) -> None:
        items, totals, pieces, rows = zip(*work, strict=True)
        pieces += pieces[:1] * (count - len(pieces))
        inputs = {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}
        tower: Any = self._slots.parts.tower
        tower = tower if slot == NO_SLOT else tower.replacing(self._slots.loaded[slot].tower)
        batch = (np.array(slot, np.int32), padded(np.concatenate(rows), count * len(rows[0]), OUT_OF_BOUNDS))
        self.pool, _ = self._programs.run(
            Program("tower", bucket, None, tower), self.pool, as_words(batch), inputs
        )
        for features, total in zip(items, totals, strict=True):
            features.pieces_done += 1
            features.is_encoded = features.pieces_done == total
            self.encoded += features.is_encoded
