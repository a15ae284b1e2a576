"""The programs that run on the device. Shapes are static; all else is data.

A step is `run_decoder` over a bucket of tokens, then `run_head` over a bucket of the rows that sample. Each
program takes its module, the state that it updates in place, and its inputs, and returns state and outputs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmm.layers.attention import StepContext
from jaxmm.layers.decoder import Decoder, Head
from jaxmm.layers.rotary import rotation
from jaxmm.layers.routing import MixedRouting, UniformRouting
from jaxmm.models.tower import Tower
from jaxmm.runtime.kernels import Kernels
from jaxmm.runtime.sampling import SamplingBatch, Scores, sample, score
from pallas_kernels.lora import Segments
from pallas_kernels.paged_attention import RaggedBatch, plan_attention


class DecoderBatch(NamedTuple):
    token_ids: jax.Array  # [tokens]; -1 - seat for a token that the host has not seen yet
    positions: jax.Array  # [1 or 3 axes, tokens]
    pages: jax.Array  # [tokens]; past the pool for padding
    page_offsets: jax.Array  # [tokens]
    drops_embedding: jax.Array  # [tokens]; where the given row stands in for the token's embedding
    ragged: RaggedBatch
    segments: Segments


class HeadBatch(NamedTuple):
    rows: jax.Array  # [rows] which sequences of the decoder's batch
    segments: Segments
    sampling: SamplingBatch


class SamplerState(NamedTuple):
    history: jax.Array  # [seats, the largest vocabulary]
    last_tokens: jax.Array  # [seats]


def run_decoder(
    decoder: Decoder,
    pools: list[jax.Array],
    batch: DecoderBatch,
    given_rows: jax.Array,
    last_tokens: jax.Array,
    *,
    kernels: Kernels,
) -> tuple[list[jax.Array], tuple[jax.Array, jax.Array]]:
    """Run prefill and decode tokens together. `given_rows` [tokens, hidden] are added to the embeddings.

    Gives the final hidden states of all tokens [tokens, hidden], and of each sequence's last [seats, hidden].
    """
    config, num_tokens = decoder.config, len(batch.token_ids)
    context = StepContext(
        routing=MixedRouting.plan(batch.segments, num_tokens, kernels.lora),
        rotation=rotation(
            batch.positions, config.rotary_frequencies, config.rotary_axes, config.rotary_amplitude
        ),
        pages=batch.pages,
        page_offsets=batch.page_offsets,
        attention_plan=plan_attention(
            batch.ragged, num_tokens=num_tokens, group_size=config.group_size, backend=kernels.attention
        ),
        attention_backend=kernels.attention,
    )
    token_ids = jnp.where(
        batch.token_ids < 0, last_tokens[jnp.maximum(-1 - batch.token_ids, 0)], batch.token_ids
    )
    x = jnp.where(batch.drops_embedding[:, None], 0, decoder.embed(token_ids)) + given_rows
    hidden, pools = decoder(x, pools, context)
    last = hidden[jnp.maximum(batch.ragged.query_starts[1:] - 1, 0)]
    return pools, (hidden, jnp.pad(last, ((0, len(last_tokens) - len(last)), (0, 0))))


def run_head(
    head: Head,
    state: SamplerState,
    batch: HeadBatch,
    last: jax.Array,
    allowed: jax.Array | None,
    *,
    kernels: Kernels,
) -> tuple[SamplerState, Scores]:
    """Choose a token for each row, from the hidden states `last` [seats, hidden]."""
    logits = head(last[batch.rows], MixedRouting.plan(batch.segments, len(batch.rows), kernels.lora))
    scores, history = sample(logits, state.history, batch.sampling, allowed)
    last_tokens = state.last_tokens.at[batch.sampling.seat].set(scores.tokens, mode="drop")
    return SamplerState(history, last_tokens), scores


def score_prompt(
    head: Head, state: None, batch: tuple[jax.Array, jax.Array], hidden: jax.Array, *, kernels: Kernels
) -> tuple[None, Scores]:
    """Log-probabilities of targets [rows] after the hidden states [rows, hidden] of one sequence."""
    slot, targets = batch
    return None, score(head(hidden, UniformRouting(slot)), targets, jnp.bool_(True))


def run_tower(
    tower: Tower, state: None, slot: jax.Array, inputs: dict[str, jax.Array], *, kernels: Kernels
) -> tuple[None, jax.Array]:
    """One call's inputs -> features [features, hidden], under one adapter."""
    return None, tower(inputs, UniformRouting(slot), kernels.tower)
