"""Runs the scheduler's chunks on the device. A step is started, and its outputs are collected later."""

from itertools import accumulate
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmm.adapters.adapter import Adapter, Needs
from jaxmm.adapters.banks import BankLayout
from jaxmm.models.family import HEAD, Model
from jaxmm.models.weights import BaseWeights
from jaxmm.runtime.image_features import ImageFeatures
from jaxmm.runtime.kernels import KernelChoice
from jaxmm.runtime.memory import MemoryPlan
from jaxmm.runtime.packing import buckets, pack_decoder
from jaxmm.runtime.parameters import flatten, load_weights
from jaxmm.runtime.programs import Call, Programs
from jaxmm.runtime.sampler import Sampler, TokenScore, token_scores
from jaxmm.runtime.sampling import Scores
from jaxmm.runtime.sharding import Sharding
from jaxmm.runtime.slots import AdapterSlots
from jaxmm.runtime.step import run_decoder
from jaxmm.scheduling.sequence import PAGE_SIZE, Chunk, feature_rows, pages_for

KV_HEADS_AXIS = 2


class StartedStep(NamedTuple):
    chunks: list[Chunk]
    hidden: jax.Array  # [tokens, hidden]
    last: jax.Array  # [seats, hidden]
    sampled: list[tuple[list[int], Scores]]
    prompt_scores: dict[int, list[TokenScore]]  # by chunk


class StepOutputs(NamedTuple):
    """Each is by the chunk's index, for the chunks that have one."""

    sampled: dict[int, TokenScore]
    prompt_scores: dict[int, list[TokenScore]]
    pooled: dict[int, np.ndarray]  # float32 [hidden]: the last hidden state, or the sum of the chunk's


class Runner:
    """`share` is the abstract model that one device runs."""

    def __init__(
        self, base: BaseWeights, share: Model, sharding: Sharding, plan: MemoryPlan, choice: KernelChoice
    ) -> None:
        self._config, self._sharding, self._plan = share.decoder.config, sharding, plan
        weights, self.weight_samples = load_weights(base, share, sharding, plan.dtype)
        self._decoder = flatten(share.decoder, "decoder").replacing(weights)
        programs = self.programs = Programs(choice, sharding)
        slots = self.slots = AdapterSlots(base.model, share, sharding, plan, choice)
        head = flatten(share.decoder.head, HEAD).replacing(weights)
        self._sampler = Sampler(head, self._config.vocab_size, programs, slots, sharding, plan.max_num_seqs)
        self.images = None
        if share.tower:
            tower = flatten(share.tower, "tower").replacing(weights)
            self.images = ImageFeatures(
                share.tower, tower, programs, slots, plan.tower_buckets, sharding.size
            )
        self._no_rows = {
            size: sharding.zeros((size, self._config.hidden_size), plan.dtype)
            for size in buckets(plan.step_tokens, on_cpu=sharding.on_cpu)
        }
        # To scatter into a bfloat16 pool, XLA:CPU in JAX 0.10 converts all of it to float32 and back.
        as_bits = sharding.on_cpu and choice.kernels.attention == "xla" and plan.dtype.itemsize == 2
        self._pool_dtype = np.uint16 if as_bits else plan.dtype
        self._allocate_pools()

    def _allocate_pools(self) -> None:
        shape = self._config.pool_shape(self._plan.num_pages, PAGE_SIZE)
        self._pools = [
            self._sharding.zeros(shape, self._pool_dtype, KV_HEADS_AXIS)
            for _ in range(self._config.num_layers)
        ]

    def reset(self) -> None:
        """Start afresh after an interrupted step, which may have consumed the donated buffers."""
        # A traceback may still refer to the old pool, and there is no room for two.
        for array in self._pools:
            if not array.is_deleted():
                array.delete()
        self._allocate_pools()
        self._sampler.reset()
        self.slots.clear()

    def provide(self, layout: BankLayout, needs: list[Needs]) -> None:
        """Make room for adapters. No step may be under way."""
        changed = self._sampler.expect_heads({each.vocab_size for each in needs if each.own_head})
        self.programs.forget(changed | self.slots.grow(layout))

    def warmup(self) -> None:
        """Compile every program, on inputs that change nothing. No step may be under way."""
        for size in self._no_rows:
            _, last = self._run_decoder([], size)
        self._sampler.warmup(last)
        if self.images:
            self.images.warmup()
        self.slots.load(0, Adapter(key=b""))  # The slot's tenant is loaded again before it is next used.

    def start(self, chunks: list[Chunk]) -> StartedStep:
        for slot, adapter in {chunk.sequence.slot: chunk.sequence.adapter for chunk in chunks}.items():
            if adapter:
                self.slots.load(slot, adapter)
        first_rows = [0, *accumulate([chunk.end - chunk.start for chunk in chunks])]
        hidden, last = self._run_decoder(
            chunks, next(size for size in self._no_rows if size >= first_rows[-1])
        )
        sampled = self._sampler.start(chunks, last)
        prompt_scores = {
            row: self._sampler.score_prompt(chunk, np.asarray(hidden)[first_rows[row] :])
            for row, chunk in enumerate(chunks)
            if chunk.sequence.scores_prompt and chunk.start < chunk.sequence.prompt_length
        }
        return StartedStep(chunks, hidden, last, sampled, prompt_scores)

    def collect(self, step: StartedStep) -> StepOutputs:
        """Wait for a step."""
        outputs = StepOutputs({}, step.prompt_scores, {})
        for rows, scores in step.sampled:
            num_top = [step.chunks[row].sequence.params.logprobs for row in rows]
            outputs.sampled.update(zip(rows, token_scores(scores, num_top), strict=True))
        first = 0
        for row, (sequence, start, end, is_last) in enumerate(step.chunks):
            if sequence.pooling == "mean":
                outputs.pooled[row] = np.asarray(step.hidden)[first : first + end - start].sum(0, np.float32)
            elif sequence.pooling and is_last:
                outputs.pooled[row] = np.asarray(step.last)[row].astype(np.float32)
            first += end - start
        return outputs

    def _run_decoder(self, chunks: list[Chunk], bucket: int) -> tuple[jax.Array, jax.Array]:
        given_rows, drops_embedding = self._given_rows(chunks, bucket)
        batch = pack_decoder(
            chunks,
            drops_embedding,
            max_num_seqs=self._plan.max_num_seqs,
            max_pages=pages_for(self._plan.max_model_len),
            axes=3 if self._config.rotary_axes else 1,
        )
        arrays = (given_rows, self._sampler.state.last_tokens)
        call = Call(run_decoder, self._decoder, self.slots.banks["decoder"], self._pools, batch, arrays)
        self._pools, outputs = self.programs.run(("decoder", f"{bucket} token(s)"), call)
        return outputs

    def _given_rows(self, chunks: list[Chunk], bucket: int) -> tuple[Any, np.ndarray]:
        """Image features and adapters' own embeddings [bucket, hidden], and where they replace the base's."""
        drops_embedding, first = np.zeros(bucket, bool), 0
        tables, images, places = [], [], []
        for sequence, start, end, _ in chunks:
            if sequence.adapter and sequence.adapter.embedding:
                rows = sequence.adapter.embedding(np.array(sequence.token_ids[start:end]))
                tables.append((slice(first, first + len(rows)), rows * self._config.embedding_scale))
            for span in sequence.images if start < sequence.prompt_length else ():
                if features := feature_rows(span, start, end):
                    images.append((span.image, sequence))
                    places.append((span.token_indices[features] - start + first, features))
            first += end - start
        if not (tables or images):
            return self._no_rows[bucket], drops_embedding
        given = np.zeros((bucket, self._config.hidden_size), self._plan.dtype)
        for place, rows in tables:
            given[place], drops_embedding[place] = rows, True
        if self.images and images:
            for (indices, features), encoded in zip(places, self.images.get(images), strict=True):
                if self.images.tower.adds_to_embeddings:
                    given[indices] += encoded[features]
                else:
                    given[indices], drops_embedding[indices] = encoded[features], True
        return self._sharding.put(given, given.shape), drops_embedding
