"""Runs the scheduler's chunks on the device."""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm.models.family import Model
from jaxmm.runtime.image_features import ImageFeatures
from jaxmm.runtime.kernels import KernelChoice
from jaxmm.runtime.memory import MemoryPlan
from jaxmm.runtime.packing import buckets, history_row, pack, uses_history
from jaxmm.runtime.programs import Programs
from jaxmm.runtime.sampling import Scores
from jaxmm.runtime.step import StepState, write_row
from jaxmm.scheduling.sequence import NO_SLOT, PAGE_SIZE, Chunk, Sequence, feature_rows

# Small steps are bound by reading the weights, so finer buckets there would only add compilations.
SMALLEST_BUCKET, SECOND_BUCKET = 4, 16
SCORED_ROWS = 64


class TokenScore(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]


class ChunkOutput(NamedTuple):
    sampled: TokenScore | None
    prompt_scores: list[TokenScore]  # of the prompt's tokens from start + 1 on, if the sequence asks


class Runner:
    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        choice: KernelChoice,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        max_loras: int,
    ) -> None:
        self.programs = Programs(model, choice, plan, max_loras)
        self.images = ImageFeatures(self.programs, plan.max_crops)
        self._config, self._plan, self._max_num_seqs = model.decoder.config, plan, max_num_seqs
        self._crop_shape = model.tower.crop_shape if model.tower else ()
        self._buckets = [SMALLEST_BUCKET, *buckets(SECOND_BUCKET, max_num_batched_tokens)]
        self._no_features = {size: jax.device_put(self._blank_rows(size)) for size in self._buckets}
        self._allocate_state()

    def _allocate_state(self) -> None:
        shape = self._config.pool_shape(self._plan.num_pages, PAGE_SIZE)
        self._state: Any = StepState(
            [jnp.zeros(shape, self._plan.dtype) for _ in range(self._config.num_layers)],
            jnp.zeros((self._max_num_seqs, self._config.vocab_size), jnp.int32),
        )
        # The sequence that each seat's history describes, and up to which token.
        self._history_of: dict[int, tuple[weakref.ref[Sequence], int]] = {}

    def reset(self) -> None:
        """Start afresh after an interrupted step, which may have consumed the donated buffers."""
        # A traceback may still refer to the old pool, and there is no room for two.
        for array in jax.tree.leaves(self._state):
            if not array.is_deleted():
                array.delete()
        self._allocate_state()
        self.programs.clear_banks()

    def warmup(self) -> None:
        """Compile every program, on inputs that change nothing."""
        for size in self._buckets:
            self._step([], size)
        for crops in self.images.buckets:
            self.programs.tower(np.zeros((crops, *self._crop_shape), np.float32), NO_SLOT)
        self.programs.score(self._blank_rows(SCORED_ROWS), np.zeros(SCORED_ROWS, np.int32), NO_SLOT)
        # These two are rewritten before they are next read.
        self.programs.load(0, None)
        self._history_of.pop(0, None)
        self._write_history(0, np.zeros(self._config.vocab_size, np.int32))

    def run(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.adapter:
                self.programs.load(sequence.slot, sequence.adapter)
            if chunk.samples and uses_history(sequence):
                owner = weakref.ref(sequence)
                if self._history_of.get(sequence.seat) != (owner, chunk.end):
                    self._write_history(sequence.seat, history_row(sequence, self._config.vocab_size))
                self._history_of[sequence.seat] = (owner, chunk.end + 1)  # the step counts its own token
        num_tokens = sum(end - start for _, start, end in chunks)
        scores, hidden = self._step(chunks, next(size for size in self._buckets if size >= num_tokens))
        outputs, first_row = [], 0
        for row, chunk in enumerate(chunks):
            sequence, start, end = chunk
            sampled = _token_score(scores, row, sequence.params.logprobs) if chunk.samples else None
            scored = (
                self._score_prompt(chunk, np.asarray(hidden)[first_row:]) if sequence.scores_prompt else []
            )
            outputs.append(ChunkOutput(sampled, scored))
            first_row += end - start
        return outputs

    def _blank_rows(self, rows: int) -> np.ndarray:
        return np.zeros((rows, self._config.hidden_size), self._plan.dtype)

    def _write_history(self, seat: int, row: np.ndarray) -> None:
        self._state = self._state._replace(history=write_row(self._state.history, np.int32(seat), row))

    def _step(self, chunks: list[Chunk], bucket: int) -> tuple[Scores, jax.Array]:
        batch = pack(
            chunks,
            self._image_features(chunks, bucket),
            num_tokens=bucket,
            max_num_seqs=self._max_num_seqs,
            max_model_len=self._plan.max_model_len,
        )
        self._state, scores, hidden = self.programs.step(self._state, batch)
        return jax.device_get(scores), hidden

    def _image_features(self, chunks: list[Chunk], bucket: int) -> Any:
        """[bucket, hidden], with features in the rows of image tokens. Encodes only this step's images."""
        features, first_row = None, 0
        for sequence, start, end in chunks:
            for span in sequence.images:
                if rows := feature_rows(span, start, end):
                    features = self._blank_rows(bucket) if features is None else features
                    places = span.token_indices[rows] - start + first_row
                    features[places] = self.images.get(span.image, sequence)[rows]
            first_row += end - start
        return self._no_features[bucket] if features is None else features

    def _score_prompt(self, chunk: Chunk, hidden: np.ndarray) -> list[TokenScore]:
        """`hidden` [rows, hidden] starts at the chunk's first token."""
        sequence, start, end = chunk
        targets = sequence.token_ids[start + 1 : min(end + 1, sequence.prompt_length)]
        scored = []
        for first in range(0, len(targets), SCORED_ROWS):
            count = min(SCORED_ROWS, len(targets) - first)
            rows, tokens = self._blank_rows(SCORED_ROWS), np.zeros(SCORED_ROWS, np.int32)
            rows[:count], tokens[:count] = hidden[first : first + count], targets[first : first + count]
            scores = jax.device_get(self.programs.score(rows, tokens, sequence.slot))
            scored += [_token_score(scores, row, sequence.params.prompt_logprobs) for row in range(count)]
        return scored


def _token_score(scores: Scores, row: int, num_top: int | None) -> TokenScore:
    top = {}
    if num_top:
        tokens, logprobs = scores.top_tokens[row, :num_top], scores.top_logprobs[row, :num_top]
        top = dict(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    return TokenScore(int(scores.tokens[row]), float(scores.logprobs[row]), top)
