"""Continuous batching with chunked prefill, a prefix cache and pre-emption.

Calls take turns, each call's sequences are admitted in order of arrival, and the last admitted is pre-empted
first. The pool holds any one sequence, so the first always advances. One that waits for an adapter slot lets
others by, but only `max_num_seqs` of them, so none starves.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, starmap, takewhile
from typing import Any

from jaxmm.errors import InputError
from jaxmm.scheduling.media import MediaCache
from jaxmm.scheduling.pool import Pool
from jaxmm.scheduling.sequence import NO_ROW, NO_SLOT, PAGE_SIZE, Chunk, Sequence, pages_for
from jaxmm.scheduling.spans import span_across, two_way_spans
from jaxmm.scheduling.states import StateCache
from jaxmm.scheduling.windows import WindowCache

LOOKAHEAD = 256


class Scheduler:
    def __init__(self, plan: Any, *, prefix_caching: bool) -> None:
        """`plan` has the limits, as a `MemoryPlan` names them."""
        self.pages, self.media = Pool(plan.num_pages, plan.max_idle_pages), MediaCache(plan.feature_rows)
        self.slots, self.rows = Pool(plan.max_loras), Pool(plan.max_num_seqs)
        self.states = StateCache(plan.num_states, plan.max_idle_states) if plan.num_states else None
        self.windows = WindowCache(*plan.window_pool[:3]) if plan.window_pool else None
        self.waiting: deque[Sequence] = deque()  # in order of their turns
        self._turn, self._last_turns = 0, dict[object, int]()  # the latest taken, and each call's last given
        self.running: list[Sequence] = []  # in order of admission
        self.preemptions = 0
        self._foreseen_keys: set[bytes] = set()
        self._plan, self._step_tokens, self._prefix_caching = plan, plan.step_tokens, prefix_caching

    @property
    def num_free_pages(self) -> int:
        """The pools' free memory, in pages of all layers."""
        return self._plan.whole_pages(self.pages.num_free, self.windows.pool.num_free if self.windows else 0)

    def foresee(self, sequence: Sequence) -> None:
        """Before `add`, guess its hit from the cache and from the sequence before. Needs no lock."""
        if not self._prefix_caching:
            return
        self._find_spans(sequence)  # Keys depend on them.
        keys = [sequence.page_key(page) for page in range(sequence.first_needed // PAGE_SIZE)]
        hits = takewhile(lambda key: key in self._foreseen_keys or self.pages.find(key) is not None, keys)
        sequence.expected_hit, self._foreseen_keys = PAGE_SIZE * len(list(hits)), set(keys)

    def add(self, sequence: Sequence) -> None:
        """Raises InputError if no step could run it."""
        self._find_spans(sequence)
        for span in sequence.spans:
            if (length := span.end - span.start) > self._plan.longest_span:
                raise InputError(
                    f"The prompt's images span {length} tokens that attend both ways, and so must run in one "
                    f"step. Raise max_num_batched_tokens to {length}, or give fewer or smaller images."
                )
        sequence.turn = 1 + max(self._turn, self._last_turns.get(sequence.call, 0))
        self._last_turns[sequence.call] = sequence.turn
        insort(self.waiting, sequence, key=lambda each: each.turn)

    def remove(self, sequence: Sequence) -> None:
        """Take out a finished or aborted sequence. Its full pages stay in the prefix cache."""
        if sequence.row != NO_ROW:
            self.running.remove(sequence)
            self._publish_pages(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def next_waiting(self) -> Iterator[Sequence]:
        return islice(self.waiting, LOOKAHEAD)

    def schedule(
        self, can_admit: Callable[[Sequence], bool] = lambda _: True, *, wait_for_media: bool = False
    ) -> list[Chunk]:
        """The next step's chunks, grouped by adapter slot. The caller must start them before it calls again.

        With `wait_for_media`, the step ends before the first running sequence whose media are not encoded.
        """
        for sequence in self.running:
            if sequence.features and sequence.num_scheduled >= sequence.prompt_length:
                self._release_media(sequence)
            if self.windows:
                self.windows.slide(sequence)
        chunks: list[Chunk] = []
        budget, preemptions = self._step_tokens, self.preemptions
        while budget > 0:
            if len(chunks) < len(self.running):
                sequence = self.running[len(chunks)]
                if wait_for_media and not all(each.is_encoded for each in sequence.features.values()):
                    break
                if sequence.length > len(sequence.pages) * PAGE_SIZE and not self._grow([sequence], 0):
                    self._preempt_youngest()
                    continue
                start = sequence.num_scheduled
                end = min(sequence.length, start + budget)
                if span := span_across(sequence.spans, end):
                    if span.start <= start and self._step_tokens - budget > len(chunks):
                        break  # Only a step with no other prompt grows to hold a span.
                    end = span.start if span.start > start else span.end
                if self.windows:
                    if self.windows.missing(sequence, end) > self.windows.pool.num_free:
                        self._preempt_youngest()
                        continue
                    self.windows.grow(sequence, end)
                sequence.num_scheduled = end
                # Each layer writes before it attends, so a sequence in this very step may share these pages.
                self._publish_pages(sequence)
                if self.states:
                    self.states.start_chunk(sequence, start, end)
                chunks.append(Chunk(sequence, start, end, end == sequence.length))
                budget = 0 if span else budget - (end - start)  # None may overtake an unfinished prompt.
            elif self.preemptions > preemptions or not self._admit_next(can_admit):
                break
        return sorted(chunks, key=lambda chunk: chunk.sequence.slot)

    def reserve_passes(self, chunks: list[Chunk], most: int) -> int:
        """How many tokens, up to `most`, the step gives each sequence. Takes the pages for them.

        It is more than one only if every running sequence goes on from a token that is on the device.
        """
        if most < 2 or sum(start >= len(each.token_ids) for each, start, _, _ in chunks) < len(self.running):
            return 1
        # A sequence that stops idles for the rest of its step, so young answers take short steps.
        age = sum(each.length - each.prompt_length for each in self.running) // len(self.running)
        passes = min(most, 1 + age // 4, *(each.max_length - each.length for each in self.running))
        ends = [(each, each.length + passes - 1) for each in self.running]
        if self.windows and sum(starmap(self.windows.missing, ends)) > self.windows.pool.num_free:
            return 1
        if not self._grow(self.running, passes - 1):
            return 1
        if self.windows:
            for sequence, end in ends:
                self.windows.grow(sequence, end)
        return passes

    def advance(self, chunks: list[Chunk], passes: int) -> None:
        """Count the tokens that a started step will give. Sequences that reach their limit make room now."""
        for sequence, _, _, is_last in chunks:
            if is_last:
                sequence.length += passes
                sequence.num_scheduled += passes - 1
                if sequence.length >= sequence.max_length:
                    self.remove(sequence)

    def _find_spans(self, sequence: Sequence) -> None:
        sequence.spans = two_way_spans(sequence.images, self._plan.two_way, sequence.prompt_length)

    def _publish_pages(self, sequence: Sequence) -> None:
        """Those that are full, of tokens that the host has seen."""
        full = min(sequence.num_scheduled, len(sequence.token_ids)) // PAGE_SIZE
        while self._prefix_caching and (page := sequence.num_published) < full:
            self.pages.publish(sequence.pages[page], sequence.page_key(page))
            if self.windows:
                self.windows.publish(sequence, page)
            sequence.num_published += 1

    def _grow(self, sequences: list[Sequence], more_tokens: int) -> bool:
        needed = [max(0, pages_for(each.length + more_tokens) - len(each.pages)) for each in sequences]
        if sum(needed) > self.pages.num_free:
            return False
        for sequence, count in zip(sequences, needed, strict=True):
            sequence.pages.extend(self.pages.take() for _ in range(count))
        return True

    def _admit_next(self, can_admit: Callable[[Sequence], bool]) -> bool:
        """Admit the first waiting sequence whose adapter has or can get a slot."""
        for sequence in self.next_waiting() if self.rows.num_free else ():
            first = self.waiting[0]
            if sequence is not first and first.overtaken >= self.rows.size:
                break
            has_slot = not sequence.adapter or self.slots.find(sequence.adapter.key) is not None
            if (has_slot or self.slots.num_free) and can_admit(sequence):
                if not self._admit(sequence):
                    break
                first.overtaken += sequence is not first
                self.waiting.remove(sequence)
                if first.turn > self._turn:
                    self._turn = first.turn
                    self._last_turns = {call: x for call, x in self._last_turns.items() if x > self._turn}
                self.running.append(sequence)
                return True
        return False

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        if self._prefix_caching:
            for index in range(sequence.first_needed // PAGE_SIZE):
                if (page := self.pages.find(sequence.page_key(index))) is None:
                    break
                hits.append(page)
        return hits

    def _admit(self, sequence: Sequence) -> bool:
        """Give the sequence a row, its adapter's slot, its cached pages and its media, if all fit."""
        adapter = sequence.adapter
        slot = self.slots.find(adapter.key) if adapter else NO_SLOT
        hits = cached = self._cached_pages(sequence)
        if self.states:
            hits = cached[: self.states.usable_pages(sequence, len(cached))]
            if not self.states.has_room(sequence, len(hits)):
                return False
        if self.windows:
            hits = cached[: self.windows.usable_pages(sequence, len(cached))]
            if not self.windows.has_room(sequence, len(hits), self._step_tokens):
                return False
        needed = pages_for(len(sequence.token_ids)) - sum(not self.pages.is_free(page) for page in hits)
        spans = [span for span in sequence.images if span.token_indices[-1] >= len(hits) * PAGE_SIZE]
        sizes = {sequence.media_key(span): span.image.num_features for span in spans}
        if needed > self.pages.num_free or (features := self.media.hold(sizes)) is None:
            return False
        if adapter:
            if slot is None:
                self.slots.publish(slot := self.slots.take(), adapter.key)
            else:
                self.slots.hold(slot)
            sequence.slot = slot
        if self.states:
            self.states.admit(sequence, len(hits))
            if self._prefix_caching:
                others = (each for each in self.waiting if each is not sequence)
                self.states.plan_snapshots(sequence, len(cached), others)
        if self.windows:
            self.windows.admit(sequence, len(hits))
        for page in hits:
            self.pages.hold(page)
        sequence.pages.extend(hits)
        sequence.features, sequence.row, sequence.has_history = features, self.rows.take(), False
        sequence.num_scheduled, sequence.num_published = len(hits) * PAGE_SIZE, len(hits)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_scheduled
        return True

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        sequence.turn = 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        # Last page first, so that eviction eats a cached prefix from its end.
        while sequence.pages:
            self.pages.release(sequence.pages.pop())
        if sequence.slot != NO_SLOT:
            self.slots.release(sequence.slot)
        if self.states:
            self.states.release(sequence)
        if self.windows:
            self.windows.release(sequence)
        self.rows.release(sequence.row)
        self._release_media(sequence)
        sequence.slot, sequence.row, sequence.num_scheduled = NO_SLOT, NO_ROW, 0

    def _release_media(self, sequence: Sequence) -> None:
        self.media.release(sequence.features.values())
        sequence.features = {}
