"""Continuous batching with chunked prefill, a prefix cache and pre-emption.

Sequences are admitted in order of arrival and the youngest is pre-empted first. The pool holds any one
sequence, so the oldest always advances and none starves.
"""

from collections import deque

from jaxmm.scheduling.leases import Leases
from jaxmm.scheduling.sequence import NO_SLOT, PAGE_SIZE, Chunk, Sequence, pages_for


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
        self.pages = Leases(num_pages)
        self.slots = Leases(max_loras)
        self.seats = Leases(max_num_seqs)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._step_tokens = max_num_batched_tokens
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take out a finished or aborted sequence. Its full pages stay in the prefix cache."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step's chunks, grouped by adapter slot. The caller must run them before it calls again."""
        chunks: list[Chunk] = []
        budget, preemptions = self._step_tokens, self.preemptions
        while budget:
            if len(chunks) < len(self.running):
                sequence = self.running[len(chunks)]
                if not self._grow(sequence):
                    self._preempt_youngest()
                    continue
                chunks.append(self._next_chunk(sequence, budget))
                budget -= chunks[-1].end - chunks[-1].start
            elif self.waiting and self.preemptions == preemptions and self._admit(self.waiting[0]):
                self.running.append(self.waiting.popleft())
            else:
                break
        return sorted(chunks, key=lambda chunk: chunk.sequence.slot)

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_scheduled
        end = sequence.num_scheduled = min(len(sequence.token_ids), start + budget)
        if self._prefix_caching:
            # Each layer writes before it attends, so a sequence in this very step may share these pages.
            for page in range(start // PAGE_SIZE, end // PAGE_SIZE):
                self.pages.publish(sequence.pages[page], sequence.page_key(page))
        return Chunk(sequence, start, end)

    def _grow(self, sequence: Sequence) -> bool:
        needed = pages_for(len(sequence.token_ids)) - len(sequence.pages)
        if needed > self.pages.num_free:
            return False
        sequence.pages += [self.pages.take() for _ in range(needed)]
        return True

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        if self._prefix_caching and not sequence.scores_prompt:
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
        if not self.seats.num_free or (slot is None and not self.slots.num_free):
            return False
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
        sequence.num_scheduled = len(hits) * PAGE_SIZE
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
        sequence.pages, sequence.slot, sequence.num_scheduled = [], NO_SLOT, 0
