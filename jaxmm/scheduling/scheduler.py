"""Continuous batching with chunked prefill, a prefix cache and pre-emption.

Sequences are admitted in order of arrival, and the last admitted is pre-empted first. The pool holds any one
sequence, so the first always advances. One that waits for an adapter slot lets others by, but only
`max_num_seqs` of them, so none starves.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from jaxmm.scheduling.pool import Pool
from jaxmm.scheduling.sequence import NO_SEAT, NO_SLOT, PAGE_SIZE, Chunk, Sequence, pages_for

LOOKAHEAD = 256


class Scheduler:
    def __init__(
        self,
        *,
        num_pages: int,
        max_loras: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        prefix_caching: bool,
    ) -> None:
        self.pages = Pool(num_pages)
        self.slots = Pool(max_loras)
        self.seats = Pool(max_num_seqs)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in order of admission
        self.preemptions = 0
        self._step_tokens = max_num_batched_tokens
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take out a finished or aborted sequence. Its full pages stay in the prefix cache."""
        if sequence.seat != NO_SEAT:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def next_waiting(self) -> Iterator[Sequence]:
        return islice(self.waiting, LOOKAHEAD)

    def schedule(self, can_load: Callable[[Sequence], bool] = lambda _: True) -> list[Chunk]:
        """The next step's chunks, grouped by adapter slot. The caller must start them before it calls again.

        `can_load` says whether a sequence's adapter may be put in a free slot now.
        """
        chunks: list[Chunk] = []
        budget, preemptions = self._step_tokens, self.preemptions
        while budget:
            if len(chunks) < len(self.running):
                sequence = self.running[len(chunks)]
                if sequence.length > len(sequence.pages) * PAGE_SIZE and not self._grow(sequence):
                    self._preempt_youngest()
                    continue
                chunks.append(chunk := self._next_chunk(sequence, budget))
                budget -= chunk.end - chunk.start
            elif self.preemptions > preemptions or not self._admit_next(can_load):
                break
        return sorted(chunks, key=lambda chunk: chunk.sequence.slot)

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_scheduled
        end = sequence.num_scheduled = min(sequence.length, start + budget)
        # Each layer writes before it attends, so a sequence in this very step may share these pages.
        while self._prefix_caching and (page := sequence.num_published) < end // PAGE_SIZE:
            if (page + 1) * PAGE_SIZE > len(sequence.token_ids):
                break  # The host has not seen its last token yet.
            self.pages.publish(sequence.pages[page], sequence.page_key(page))
            sequence.num_published += 1
        return Chunk(sequence, start, end, end == sequence.length)

    def _grow(self, sequence: Sequence) -> bool:
        needed = pages_for(sequence.length) - len(sequence.pages)
        if needed > self.pages.num_free:
            return False
        sequence.pages += [self.pages.take() for _ in range(needed)]
        return True

    def _admit_next(self, can_load: Callable[[Sequence], bool]) -> bool:
        """Admit the first waiting sequence whose adapter has or can get a slot."""
        for sequence in self.next_waiting() if self.seats.num_free else ():
            first = self.waiting[0]
            if sequence is not first and first.overtaken >= self.seats.size:
                break
            has_slot = not sequence.adapter or self.slots.find(sequence.adapter.key) is not None
            if has_slot or (self.slots.num_free and can_load(sequence)):
                if not self._admit(sequence):
                    break
                first.overtaken += sequence is not first
                self.waiting.remove(sequence)
                self.running.append(sequence)
                return True
        return False

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        if self._prefix_caching and not sequence.needs_all_hidden_states:
            # The last token always runs, since its hidden state gives the next one.
            for index in range((len(sequence.token_ids) - 1) // PAGE_SIZE):
                if (page := self.pages.find(sequence.page_key(index))) is None:
                    break
                hits.append(page)
        return hits

    def _admit(self, sequence: Sequence) -> bool:
        """Give the sequence a seat, its adapter's slot and its cached pages, if all its tokens will fit."""
        adapter = sequence.adapter
        slot = self.slots.find(adapter.key) if adapter else NO_SLOT
        hits = self._cached_pages(sequence)
        needed = pages_for(len(sequence.token_ids)) - sum(not self.pages.is_free(page) for page in hits)
        if needed > self.pages.num_free:
            return False
        if adapter:
            if slot is None:
                self.slots.publish(slot := self.slots.take(), adapter.key)
            else:
                self.slots.share(slot)
            sequence.slot = slot
        for page in hits:
            self.pages.share(page)
        sequence.pages, sequence.seat = hits, self.seats.take()
        sequence.num_scheduled, sequence.num_published = len(hits) * PAGE_SIZE, len(hits)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_scheduled
        return True

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        # Last page first, so that eviction eats a cached prefix from its end.
        for page in reversed(sequence.pages):
            self.pages.release(page)
        if sequence.slot != NO_SLOT:
            self.slots.release(sequence.slot)
        self.seats.release(sequence.seat)
        sequence.pages, sequence.slot, sequence.seat, sequence.num_scheduled = [], NO_SLOT, NO_SEAT, 0
