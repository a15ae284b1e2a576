"""Runs the scheduler's chunks on the device. A step's passes are started, and collected later."""

import logging
from collections.abc import Callable, Iterator
from itertools import accumulate, product
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmm.adapters.adapter import Adapter, Needs
from jaxmm.models.weights import BaseWeights
from jaxmm.runtime.encoder import Encoder
from jaxmm.runtime.head import Heads, token_scores
from jaxmm.runtime.kernels import KernelChoice
from jaxmm.runtime.packing import as_words
from jaxmm.runtime.parameters import Parts, load_weights
from jaxmm.runtime.programs import Programs
from jaxmm.runtime.sampling import Sampler, Scores
from jaxmm.runtime.shapes import SCORED_ROWS, Program, Shapes
from jaxmm.runtime.sharding import zeros
from jaxmm.runtime.slots import AdapterSlots
from jaxmm.scheduling.sequence import Chunk, Sequence, TokenScore

logger = logging.getLogger(__name__)


class Pass(NamedTuple):
    """One run of the decoder and the heads, which may still be under way."""

    sampled: list[tuple[list[Sequence], Scores]]
    prompt_scores: list[tuple[Chunk, list[TokenScore]]]
    to_pool: list[tuple[Chunk, jax.Array, slice]]

    def wait(self) -> None:
        jax.block_until_ready([scores.tokens for _, scores in self.sampled])

    def tokens(self) -> Iterator[tuple[Sequence, TokenScore]]:
        for sequences, scores in self.sampled:
            num_top = [each.params.logprobs for each in sequences]
            yield from zip(sequences, token_scores(scores, num_top), strict=True)

    def pooled(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        """float32 [hidden]: a sequence's last hidden state, or the sum of a chunk's."""
        return ((chunk, np.asarray(hidden)[rows].sum(0, np.float32)) for chunk, hidden, rows in self.to_pool)


class Runner:
    def __init__(self, base: BaseWeights, shapes: Shapes, choice: KernelChoice) -> None:
        self.shapes, self._sharding = shapes, shapes.sharding
        weights, self.weight_samples = load_weights(base, shapes.model, shapes.sharding, shapes.plan.dtype)
        self.programs = Programs(shapes, choice)
        self.slots = AdapterSlots(base.model, weights, shapes, choice)
        self.encoder = Encoder(shapes, self.programs, self.slots)
        self._heads = Heads(shapes, self.programs, self.slots)
        self._own_heads: dict[int, Any] = {}  # abstract, by the size of their vocabularies
        self._earlier_signatures: set[int] = set()
        self._nothing_given = {size: zeros(shapes.hidden(size)) for size in shapes.token_buckets}
        self._allocate_pools()

    def _allocate_pools(self) -> None:
        counts = [stage.module.config.num_layers for stage in self.slots.parts.stages]
        self._pools = [[zeros(self.shapes.pool) for _ in range(count)] for count in counts]
        self.encoder.pool = None if self.shapes.features is None else zeros(self.shapes.features)

    def reset(self) -> None:
        """Start afresh after an interrupted step, which may have consumed the donated buffers."""
        # A traceback may still refer to the old pools, and there is no room for two.
        for array in jax.tree.leaves((self._pools, self.encoder.pool)):
            if not array.is_deleted():
                array.delete()
        self._allocate_pools()
        self._heads.reset()
        self.slots.clear()

    def provide(self, needs: list[Needs]) -> None:
        """Fit the banks to these adapters. No step may be under way."""
        sizes = {each.vocab_size for each in needs if each.own_head}
        if self._own_heads.keys() - sizes:
            self._heads.reset()
        self._own_heads = {
            size: self._own_heads.get(size) or self.slots.abstract_head(size) for size in sizes
        }
        if (layout := self.slots.layout_for(needs)) != self.slots.layout:
            if self.programs.compiled:
                logger.info("The adapters' layers or ranks have changed: programs will be compiled again.")
            before, self.slots.layout = self.slots.parts.signatures, layout
            self.slots.clear()
            # The last layout's programs stay, for an adapter that comes and goes.
            self.programs.forget(self._earlier_signatures - before - self.slots.parts.signatures)
            self._earlier_signatures = before

    def all_programs(self, parts: Parts) -> Iterator[Program]:
        shapes = self.shapes
        if parts.tower:
            yield from (Program("tower", bucket, None, parts.tower) for bucket in shapes.plan.tower_buckets)
        for bucket, pages, stage in product(shapes.token_buckets, shapes.page_buckets, parts.stages):
            yield Program("decoder", bucket, pages, stage)
        for head in parts.head, *self._own_heads.values():
            yield from (Program("head", *each, head) for each in product(shapes.row_buckets, shapes.samplers))
            yield Program("head", SCORED_ROWS, None, head)

    def warm_writes(self) -> None:
        """Compile the small programs that write a slot and a history. No step may be under way."""
        self.slots.load(0, Adapter(key=b""))  # The slot's adapter is loaded again before it is next used.
        for size in self.slots.parts.head.module.vocab_size, *self._own_heads:
            self._heads.write_history(0, np.zeros(size, np.int32))

    def is_ready_for(self, sequence: Sequence) -> bool:
        """Whether any step with this sequence could be padded to programs that are compiled. Starts them."""
        shapes, parts = self.shapes, self.slots.parts
        needed = [
            Program("decoder", shapes.token_buckets[-1], shapes.page_buckets[-1], x) for x in parts.stages
        ]
        for head in parts.head, *self._own_heads.values():
            needed += [Program("head", shapes.row_buckets[-1], Sampler.FULL, head)]
            needed += [Program("head", SCORED_ROWS, None, head)] * sequence.scores_prompt
        for span in sequence.images:
            assert parts.tower
            sizes = parts.tower.module.buckets_for(span.image, shapes.plan.tower_buckets)
            needed += [Program("tower", size, None, parts.tower) for size in sizes]
        return self.programs.are_ready(needed)

    def encode(self, sequences: list[Sequence], *, one_call: bool = False) -> None:
        """Load the sequences' adapters, and encode their media."""
        for slot, adapter in {each.slot: each.adapter for each in sequences}.items():
            if adapter:
                self.slots.load(slot, adapter)
        self.encoder.encode(sequences, one_call=one_call)

    def execute(
        self, chunks: list[Chunk], passes: int, *, hurried: bool, catch_up: Callable[[], None]
    ) -> Iterator[Pass]:
        """Start a step. If `hurried`, it is padded to compiled programs rather than wait for its own.

        Before a grammar's masks are read, `catch_up` must hand out all earlier tokens.
        """
        self.encode([chunk.sequence for chunk in chunks])
        starts = [0, *accumulate([chunk.end - chunk.start for chunk in chunks])]
        longest, shapes = max([len(chunk.sequence.pages) for chunk in chunks]), self.shapes
        sizes = (
            x
            for x in product(shapes.token_buckets, shapes.page_buckets)
            if x[0] >= starts[-1] and x[1] >= longest
        )
        options = ([Program("decoder", *size, stage) for stage in self.slots.parts.stages] for size in sizes)
        stages = self.programs.choose(options, hurried)
        batch = shapes.pack_decoder(chunks, stages[0].bucket, stages[0].variant)
        words, given = self._sharding.put_whole(as_words(batch)), self._given_rows(chunks, starts, batch)
        calls = self._heads.prepare(chunks, passes, hurried=hurried)
        for offset in map(self._sharding.number, range(passes)):
            x, state = given, (self.encoder.pool, self._heads.last_tokens)
            for index, stage in enumerate(stages):
                first_layer = self._sharding.number(index * shapes.stage_layers)
                outputs = self.programs.run(stage, self._pools[index], words, offset, first_layer, x, *state)
                self._pools[index], (x, hidden, last) = outputs
            started = Pass([], [], [])
            for index, chunk in enumerate(chunks if passes == 1 else ()):
                if chunk.sequence.scores_prompt and chunk.start < chunk.sequence.prompt_length:
                    scores = self._heads.score_prompt(chunk, np.asarray(hidden)[starts[index] :])
                    started.prompt_scores.append((chunk, scores))
                elif chunk.sequence.pooling == "mean":
                    started.to_pool.append((chunk, hidden, slice(*starts[index : index + 2])))
                elif chunk.sequence.pooling and chunk.is_last:
                    started.to_pool.append((chunk, last, slice(index, index + 1)))
            if any(call.constrained for call in calls):
                catch_up()  # The device is busy with this pass's decoder meanwhile.
            started.sampled.extend((call.sequences, self._heads.sample(call, offset, last)) for call in calls)
            yield started

    def _given_rows(self, chunks: list[Chunk], starts: list[int], batch: Any) -> jax.Array:
        """[bucket, hidden]: adapters' own embeddings, and zeros elsewhere."""
        nothing, config = self._nothing_given[len(batch.token_ids)], self.shapes.model.decoder.config
        given = None
        for first, (sequence, start, end, _) in zip(starts, chunks, strict=False):
            if sequence.adapter and sequence.adapter.embedding:
                given = np.zeros(nothing.shape, nothing.dtype) if given is None else given
                rows = sequence.adapter.embedding(np.array(sequence.token_ids[start:end]))
                given[first : first + len(rows)] = rows * config.embedding_scale
        if given is not None and self.shapes.model.tower and not self.shapes.model.tower.adds_to_embeddings:
            given[batch.feature_rows < self.shapes.plan.feature_rows] = 0
        return nothing if given is None else self._sharding.put_whole(given)
