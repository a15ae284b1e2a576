"""The static shapes: which programs an engine has, and what each takes. Nothing here touches a device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmm.models.family import Model
from jaxmm.runtime.kernels import Kernels
from jaxmm.runtime.memory import MemoryPlan
from jaxmm.runtime.packing import as_words, pack_decoder, pack_head, padded
from jaxmm.runtime.parameters import Flat
from jaxmm.runtime.sampling import Sampler
from jaxmm.runtime.sharding import Sharding
from jaxmm.runtime.traced import run_decoder, run_head, run_tower, score_prompt
from jaxmm.scheduling.sequence import PAGE_SIZE, pages_for

SMALLEST_BATCH, SECOND_BATCH = 4, 16
SCORED_ROWS = 64
CPU_STAGES = 5
KV_HEADS_AXIS = 2
_HEADS = {sampler: partial(run_head, sampler) for sampler in Sampler}


def buckets(largest: int, *, on_cpu: bool) -> list[int]:
    """The sizes to compile, for steps of up to `largest` tokens or rows.

    Small steps are bound by reading the weights, so finer buckets would only add compilations. But a CPU
    multiplies one row half as fast again as two, and on a GPU XLA would pad each product to eight rows.
    """
    powers = [1 << n for n in range(largest.bit_length()) if 1 << n >= SECOND_BATCH]
    if largest <= SMALLEST_BATCH:
        return [SMALLEST_BATCH]
    return [size for size in (*((1, SMALLEST_BATCH) if on_cpu else (8,)), *powers) if size < largest] + [
        largest
    ]


class Program(NamedTuple):
    kind: str  # "decoder", "head" or "tower"
    bucket: int
    variant: Any  # a decoder's pages for each sequence; a head's `Sampler`, or None to score a prompt
    module: Flat

    @property
    def key(self) -> tuple[Any, ...]:
        return self.kind, self.bucket, self.variant, self.module.signature


class Shapes:
    """`model` is what one device runs."""

    def __init__(self, model: Model, sharding: Sharding, plan: MemoryPlan, kernels: Kernels) -> None:
        config, tower, on_cpu = model.decoder.config, model.tower, sharding.on_cpu
        self.model, self.sharding, self.plan = model, sharding, plan
        self.token_buckets = buckets(plan.step_tokens, on_cpu=on_cpu)
        self.row_buckets = buckets(plan.max_num_seqs, on_cpu=on_cpu)
        self.samplers = [
            each for each in Sampler if not (on_cpu and each == Sampler.PLAIN)
        ]  # it branches freely
        self.page_buckets = [pages_for(plan.max_model_len)]
        while not on_cpu and kernels.attention == "xla" and self.page_buckets[0] >= 64:
            self.page_buckets.insert(0, self.page_buckets[0] // 4)  # this path reads the whole page table
        # A CPU compiles a few layers, and runs them in turn. An even number serves alternating windows.
        self.stage_layers = 2 * math.ceil(config.num_layers / (2 * CPU_STAGES if on_cpu else 2))
        # Starting a program waits once a CPU has 32 queued.
        self.most_passes = 32 // (1 + -(-config.num_layers // self.stage_layers))
        # To scatter into a bfloat16 pool, XLA:CPU in JAX 0.10 converts all of it to float32 and back.
        stored = (
            np.uint16 if on_cpu and kernels.attention == "xla" and plan.dtype.itemsize == 2 else plan.dtype
        )
        self.pool = sharding.abstract(config.pool_shape(plan.num_pages, PAGE_SIZE), stored, KV_HEADS_AXIS)
        features = tower and (plan.feature_rows, tower.num_outputs, config.hidden_size)
        self.features = sharding.abstract(features, stored) if features else None
        self.last_tokens = sharding.abstract((plan.max_num_seqs,), np.int32)
        self.pack_decoder = partial(
            pack_decoder,
            max_num_seqs=plan.max_num_seqs,
            axes=3 if config.rotary_axes else 1,
            adds_features=bool(tower and tower.adds_to_embeddings),
        )

    def hidden(self, rows: int) -> jax.ShapeDtypeStruct:
        return self.sharding.abstract((rows, self.model.decoder.config.hidden_size), self.plan.dtype)

    def history(self, vocab_size: int) -> jax.ShapeDtypeStruct:
        return self.sharding.abstract((self.plan.max_num_seqs, vocab_size), np.int32)

    def masks(self, rows: int, vocab_size: int) -> jax.ShapeDtypeStruct:
        return self.sharding.abstract((rows, -(-vocab_size // 32)), np.uint32)

    def of(self, program: Program) -> tuple[Callable[..., Any], Any, tuple[Any, ...]]:
        """A program's function, a blank batch, and its abstract state, packed batch and further arrays."""
        (kind, bucket, variant, flat), abstract = program, self.sharding.abstract
        module, number, slot = flat.module, abstract((), np.int32), np.zeros((), np.int32)
        function: Any
        batch: Any
        arrays: Any
        if kind == "decoder":
            function, batch = run_decoder, self.pack_decoder([], bucket, variant)
            state: Any = [self.pool] * module.config.num_layers
            arrays = (number, number, self.hidden(bucket), self.features, self.last_tokens)
        elif kind == "tower":
            rows = padded([], module.num_features(bucket) * self.sharding.size)
            inputs = jax.tree.map(lambda x: abstract(x.shape, x.dtype, 0), module.blank_inputs(bucket))
            function, batch, state, arrays = run_tower, (slot, rows), self.features, (inputs,)
        elif variant is None:
            function, batch, state, arrays = (
                score_prompt,
                (slot, padded([], bucket)),
                None,
                (self.hidden(bucket),),
            )
        else:
            function, batch = _HEADS[variant], pack_head([], [], bucket, variant)
            vocab_size = variant == Sampler.FULL and module.vocab_size
            state = (self.last_tokens, self.history(vocab_size) if vocab_size else None)
            last = self.hidden(self.plan.max_num_seqs)
            arrays = (number, last, self.masks(bucket, vocab_size) if vocab_size else None)
        return function, batch, (state, abstract(as_words(batch).shape, np.int32), arrays)
