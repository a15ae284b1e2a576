"""Running the head: choosing each sequence's next token, and scoring prompts."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmm.runtime.packing import buckets, history_row, pack_head
from jaxmm.runtime.parameters import Flat
from jaxmm.runtime.programs import Call, Programs
from jaxmm.runtime.sampling import SamplingBatch, Scores
from jaxmm.runtime.sharding import Sharding
from jaxmm.runtime.slots import AdapterSlots, write_row
from jaxmm.runtime.step import HeadBatch, SamplerState, run_head, score_prompt
from jaxmm.scheduling.sequence import NO_SLOT, Chunk, Sequence

SCORED_ROWS = 64
OwnHead = tuple[Flat, int]  # an adapter's replacement for the head, and the size of its vocabulary


class TokenScore(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]


def token_scores(scores: Scores, num_top: Iterable[int | None]) -> Iterator[TokenScore]:
    """Waits for the device. `num_top` says how many likeliest tokens each row wants."""
    tokens, logprobs = np.asarray(scores.tokens).tolist(), np.asarray(scores.logprobs).tolist()
    for row, count in enumerate(num_top):
        top: dict[int, float] = {}
        if count:
            columns = (
                np.asarray(each)[row, :count].tolist() for each in (scores.top_tokens, scores.top_logprobs)
            )
            top = dict(zip(*columns, strict=True))
        yield TokenScore(tokens[row], logprobs[row], top)


class Sampler:
    def __init__(
        self,
        head: Flat,
        vocab_size: int,
        programs: Programs,
        slots: AdapterSlots,
        sharding: Sharding,
        seats: int,
    ) -> None:
        self._head, self._vocab_size, self._programs, self._slots = head, vocab_size, programs, slots
        self._sharding, self._seats, self._buckets = sharding, seats, buckets(seats, on_cpu=sharding.on_cpu)
        self._own_vocab_sizes: set[int] = set()
        self.state: Any = None
        self.reset()

    def reset(self) -> None:
        width = self._width = max(self._vocab_size, *self._own_vocab_sizes, 0)
        zeros = self._sharding.zeros
        self.state = SamplerState(zeros((self._seats, width), np.int32), zeros((self._seats,), np.int32))
        self._no_masks = {size: zeros((size, -(-width // 32)), np.uint32) for size in self._buckets}
        # The sequence that each seat's history describes, and up to which token.
        self._history_of: dict[int, tuple[weakref.ref[Sequence], int]] = {}

    def expect_heads(self, vocab_sizes: set[int]) -> set[str]:
        """Make room for adapters' own heads. Returns the programs that this changes."""
        self._own_vocab_sizes |= vocab_sizes
        if max(vocab_sizes, default=0) <= self._width:
            return set()
        self.reset()
        return {"head"}

    def warmup(self, last: jax.Array) -> None:
        own_heads = [(self._slots.abstract_head(size), size) for size in self._own_vocab_sizes]
        for own in (None, *own_heads):
            for bucket in self._buckets:
                for allowed in (None, self._no_masks[bucket]):
                    self._programs.compile(*self._head_call(own, pack_head([], [], bucket), last, allowed))
            self._programs.compile(*self._score_call(own, NO_SLOT, np.asarray(last)[:0], []))
        self._history_of.pop(0, None)
        self._write_history(0, np.zeros(self._width, np.int32))

    def start(self, chunks: list[Chunk], last: jax.Array) -> list[tuple[list[int], Scores]]:
        """Sample for the chunks that ask. Gives, for each head in use, their indices and pending scores."""
        own_heads = {slot for slot, tenant in self._slots.tenants.items() if tenant.head}
        rows_by_head = defaultdict(list)
        for row, (sequence, _, end, is_last) in enumerate(chunks):
            if is_last and not sequence.pooling:
                rows_by_head[sequence.slot if sequence.slot in own_heads else NO_SLOT].append(row)
                if end < sequence.history_until:
                    self._update_history(sequence, end)
        started = []
        for slot, rows in rows_by_head.items():
            bucket = next(size for size in self._buckets if size >= len(rows))
            batch = pack_head(chunks, rows, bucket)
            allowed = self._masks(batch.sampling, [chunks[row].sequence for row in rows])
            self.state, scores = self._programs.run(*self._head_call(self._own(slot), batch, last, allowed))
            scores.tokens.copy_to_host_async()
            scores.logprobs.copy_to_host_async()
            started.append((rows, scores))
        return started

    def score_prompt(self, chunk: Chunk, hidden: np.ndarray) -> list[TokenScore]:
        """The scores of the prompt's tokens after the chunk's first. `hidden` [rows, hidden] starts there."""
        sequence, own = chunk.sequence, self._own(chunk.sequence.slot)
        targets = sequence.token_ids[chunk.start + 1 : min(chunk.end + 1, sequence.prompt_length)]
        scored: list[TokenScore] = []
        for first in range(0, len(targets), SCORED_ROWS):
            some = targets[first : first + SCORED_ROWS]
            _, scores = self._programs.run(*self._score_call(own, sequence.slot, hidden[first:], some))
            scored += token_scores(scores, [sequence.params.prompt_logprobs] * len(some))
        vocab_size = own[1] if own else self._vocab_size  # Molmo's image tokens are beyond it.
        return [each if each.token < vocab_size else each._replace(logprob=-math.inf) for each in scored]

    def _own(self, slot: int) -> OwnHead | None:
        tenant = self._slots.tenants.get(slot)
        return (tenant.head, tenant.vocab_size) if tenant and tenant.head else None

    def _call(self, own: OwnHead | None, label: str, program: Any, *arguments: Any) -> tuple[Any, Call]:
        module, banks = (own[0], {}) if own else (self._head, self._slots.banks["head"])
        return ("head", label, own and own[1]), Call(program, module, banks, *arguments)

    def _head_call(self, own: OwnHead | None, batch: HeadBatch, last: jax.Array, allowed: Any) -> Any:
        label = f"{len(batch.rows)} {'greedy' if allowed is None else 'sampled'} row(s)"
        return self._call(own, label, run_head, self.state, batch, (last, allowed))

    def _masks(self, batch: SamplingBatch, sequences: list[Sequence]) -> jax.Array | None:
        no_masks = self._no_masks[len(batch.seat)]
        if not batch.constrained.any():
            return no_masks if batch.temperature.any() or batch.uses_history.any() else None
        masks = np.zeros(no_masks.shape, np.uint32)
        for row, sequence in enumerate(sequences):
            if sequence.allowed is not None:
                masks[row, : len(sequence.allowed)] = sequence.allowed
        return self._sharding.put(masks, masks.shape)

    def _score_call(self, own: OwnHead | None, slot: int, hidden: np.ndarray, targets: list[int]) -> Any:
        count = len(targets)
        rows, tokens = np.zeros((SCORED_ROWS, hidden.shape[1]), hidden.dtype), np.zeros(SCORED_ROWS, np.int32)
        rows[:count], tokens[:count] = hidden[:count], targets
        return self._call(
            own, "prompt scores", score_prompt, None, (np.array(slot, np.int32), tokens), (rows,)
        )

    def _update_history(self, sequence: Sequence, end: int) -> None:
        owner = weakref.ref(sequence)
        if self._history_of.get(sequence.seat) != (owner, end):
            self._write_history(sequence.seat, history_row(sequence, self._width))
        self._history_of[sequence.seat] = (owner, end + 1)  # the step counts its own token

    def _write_history(self, seat: int, row: np.ndarray) -> None:
        self.state = self.state._replace(history=write_row(self.state.history, np.int32(seat), row))
