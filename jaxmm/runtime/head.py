"""Running the head: choosing each sequence's next token, and scoring prompts."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmm.runtime.packing import as_words, history_row, pack_head, padded, sampler_for
from jaxmm.runtime.parameters import Flat
from jaxmm.runtime.programs import Programs
from jaxmm.runtime.sampling import Sampler, Scores
from jaxmm.runtime.shapes import SCORED_ROWS, Program, Shapes
from jaxmm.runtime.sharding import zeros
from jaxmm.runtime.slots import AdapterSlots, write_row
from jaxmm.scheduling.sequence import NO_SLOT, Chunk, Sequence, TokenScore


def token_scores(scores: Scores, num_top: Iterable[int | None]) -> list[TokenScore]:
    """Waits for the device. `num_top` says how many likeliest tokens each row wants."""
    tokens, logprobs = np.asarray(scores.tokens).tolist(), np.asarray(scores.logprobs).tolist()

    def top(row: int, count: int) -> dict[int, float]:
        return dict(zip(*(np.asarray(each)[row, :count].tolist() for each in scores.top or ()), strict=True))

    return [
        TokenScore(tokens[n], logprobs[n], top(n, count) if count else {}) for n, count in enumerate(num_top)
    ]


class HeadCall(NamedTuple):
    """The sequences of a step that one head serves."""

    program: Program
    words: jax.Array
    sequences: list[Sequence]
    constrained: list[int]  # the indices of those under a grammar


class Heads:
    """The base's head and adapters' own, with the sampler's state."""

    def __init__(self, shapes: Shapes, programs: Programs, slots: AdapterSlots) -> None:
        self._shapes, self._programs, self._slots = shapes, programs, slots
        self._put = shapes.sharding.put_whole
        self.reset()

    def reset(self) -> None:
        self.last_tokens = zeros(self._shapes.last_tokens)
        self._histories: dict[int, jax.Array] = {}  # by the size of a vocabulary
        self._last_masks: dict[tuple[int, int], jax.Array] = {}
        # The sequence that each row's history describes, and up to which token.
        self._history_of: dict[int, tuple[weakref.ref[Sequence], int]] = {}

    def prepare(self, chunks: list[Chunk], passes: int, *, hurried: bool) -> list[HeadCall]:
        own_heads = {slot for slot, loaded in self._slots.loaded.items() if loaded.head}
        indices_by_head = defaultdict(list)
        for index, (sequence, _, _, is_last) in enumerate(chunks):
            if is_last and not sequence.pooling:
                indices_by_head[sequence.slot if sequence.slot in own_heads else NO_SLOT].append(index)
        calls, shapes = [], self._shapes
        for slot, indices in indices_by_head.items():
            head, sequences = self._head(slot), [chunks[index].sequence for index in indices]
            sampler, every = max(map(sampler_for, sequences)), product(shapes.row_buckets, shapes.samplers)
            options = (each for each in every if each[0] >= len(indices) and each[1] >= sampler)
            [program] = self._programs.choose(([Program("head", *each, head)] for each in options), hurried)
            for sequence in sequences:
                if sequence.length < sequence.history_until:
                    if self._history_of.get(sequence.row) != (weakref.ref(sequence), sequence.length):
                        self.write_history(sequence.row, history_row(sequence, head.module.vocab_size))
                    self._history_of[sequence.row] = (weakref.ref(sequence), sequence.length + passes)
            words = self._put(as_words(pack_head(chunks, indices, program.bucket, sampler)))
            constrained = [index for index, each in enumerate(sequences) if each.allowed is not None]
            calls.append(HeadCall(program, words, sequences, constrained))
        return calls

    def sample(self, call: HeadCall, offset: jax.Array, last: jax.Array) -> Scores:
        """Start one pass of a call, from each chunk's last hidden state."""
        size = call.program.module.module.vocab_size
        history, masks = None, None
        if call.program.variant == Sampler.FULL:
            history, masks = self._history(size), self._masks(call, size)
        state = (self.last_tokens, history)
        (self.last_tokens, history), scores = self._programs.run(
            call.program, state, call.words, offset, last, masks
        )
        if history is not None:
            self._histories[size] = history
        scores.tokens.copy_to_host_async()
        scores.logprobs.copy_to_host_async()
        return scores

    def score_prompt(self, chunk: Chunk, hidden: np.ndarray) -> list[TokenScore]:
        """The scores of the prompt's tokens after the chunk's first. `hidden` [rows, hidden] starts there."""
        sequence, head = chunk.sequence, self._head(chunk.sequence.slot)
        targets = sequence.token_ids[chunk.start + 1 : min(chunk.end + 1, sequence.prompt_length)]
        scored: list[TokenScore] = []
        for first in range(0, len(targets), SCORED_ROWS):
            some = targets[first : first + SCORED_ROWS]
            rows = np.pad(hidden[first : first + len(some)], ((0, SCORED_ROWS - len(some)), (0, 0)))
            words = as_words((np.array(sequence.slot, np.int32), padded(some, SCORED_ROWS)))
            _, scores = self._programs.run(Program("head", SCORED_ROWS, None, head), None, words, rows)
            scored += token_scores(scores, [sequence.params.prompt_logprobs] * len(some))
        vocab_size = head.module.vocab_size  # Molmo's image tokens are beyond it.
        return [each if each.token < vocab_size else each._replace(logprob=-math.inf) for each in scored]

    def write_history(self, row: int, values: np.ndarray) -> None:
        self._history_of.pop(row, None)
        self._histories[len(values)] = write_row(self._history(len(values)), np.int32(row), values)

    def _history(self, vocab_size: int) -> jax.Array:
        if vocab_size not in self._histories:
            self._histories[vocab_size] = zeros(self._shapes.history(vocab_size))
        return self._histories[vocab_size]

    def _head(self, slot: int) -> Flat:
        loaded = self._slots.loaded.get(slot)
        return (loaded and loaded.head) or self._slots.parts.head

    def _masks(self, call: HeadCall, vocab_size: int) -> jax.Array:
        shape: Any = self._shapes.masks(call.program.bucket, vocab_size).shape
        if call.constrained or shape not in self._last_masks:
            masks = np.zeros(shape, np.uint32)
            for index in call.constrained:
                masks[index] = call.sequences[index].allowed
            self._last_masks[shape] = self._put(masks)  # Rows that are not constrained ignore theirs.
        return self._last_masks[shape]
