"""Choosing tokens inside the step. Options are arrays, and a stage that no row asks for is skipped."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmm.request import MAX_LOGPROBS

# A seat's history [vocab] int32 holds two flags for each token, and above them its count in the output.
IN_PROMPT, IS_STOP, ONE_OUTPUT = 1, 2, 4


class SamplingBatch(NamedTuple):
    """One entry for each sampled row. Zeros everywhere are a greedy row that asks for nothing."""

    seat: jax.Array  # out of bounds in unused rows
    temperature: jax.Array
    top_k: jax.Array  # 0 keeps all
    top_p: jax.Array  # 0 keeps all
    min_p: jax.Array
    entropy: jax.Array  # [rows, 4] uint32: the seed's two halves, the sample's index and the position
    wants_top: jax.Array
    constrained: jax.Array
    uses_history: jax.Array  # the fields below count only where this is set
    bans_stop: jax.Array
    presence_penalty: jax.Array
    frequency_penalty: jax.Array
    repetition_penalty: jax.Array


class Scores(NamedTuple):
    """One token for each row, under the raw distribution."""

    tokens: jax.Array  # [rows]
    logprobs: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, MAX_LOGPROBS]
    top_logprobs: jax.Array  # [rows, MAX_LOGPROBS]


def score(logits: jax.Array, tokens: jax.Array, wants_top: jax.Array) -> Scores:
    """logits [rows, vocab] float32; the likeliest tokens are zeros unless `wants_top` []."""
    normaliser = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    shape = (len(logits), min(MAX_LOGPROBS, logits.shape[1]))
    top_logits, top_tokens = lax.cond(
        wants_top,
        lambda: tuple(lax.top_k(logits, shape[1])),
        lambda: (jnp.zeros(shape, logits.dtype), jnp.zeros(shape, jnp.int32)),
    )
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)
    return Scores(tokens, (chosen - normaliser)[:, 0], top_tokens, top_logits - normaliser)


def sample(
    logits: jax.Array, history: jax.Array, batch: SamplingBatch, allowed: jax.Array | None
) -> tuple[Scores, jax.Array]:
    """logits [rows, vocab] float32 -> the chosen tokens, and `history` [seats, vocab] with them counted.

    `allowed` [rows, vocab / 32] has a bit for each token. It is None if every row just takes the likeliest,
    which makes a program of its own that compiles faster and needs a fraction of the memory.
    """
    if allowed is None:
        return score(logits, _argmax(logits), batch.wants_top.any()), history
    shaped = lax.cond(batch.uses_history.any(), lambda: _penalise(logits, history, batch), lambda: logits)
    shaped = _constrain(shaped, allowed, batch)
    tokens = lax.cond(batch.temperature.any(), lambda: _draw(shaped, batch), lambda: _argmax(shaped))
    history = history.at[batch.seat, tokens].add(jnp.where(batch.uses_history, ONE_OUTPUT, 0), mode="drop")
    return score(logits, tokens, batch.wants_top.any()), history


def _argmax(values: jax.Array) -> jax.Array:
    """The first largest of each row. On the CPU two plain reductions take a fraction of argmax's time."""
    is_largest, last = values == values.max(axis=1, keepdims=True), values.shape[1] - 1
    return jnp.where(is_largest, jnp.arange(last + 1, dtype=jnp.float32), last).min(axis=1).astype(jnp.int32)


def _constrain(logits: jax.Array, allowed: jax.Array, batch: SamplingBatch) -> jax.Array:
    bits = ((allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1).reshape(len(logits), -1)
    return jnp.where(batch.constrained[:, None] & (bits[:, : logits.shape[1]] == 0), -jnp.inf, logits)


def _penalise(logits: jax.Array, history: jax.Array, batch: SamplingBatch) -> jax.Array:
    history = jnp.where(batch.uses_history[:, None], history[batch.seat, : logits.shape[1]], 0)
    counts, repetition = history // ONE_OUTPUT, batch.repetition_penalty[:, None]
    seen = (history & ~IS_STOP) != 0
    logits = jnp.where(seen, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
    logits -= batch.frequency_penalty[:, None] * counts + batch.presence_penalty[:, None] * (counts > 0)
    return jnp.where(batch.bans_stop[:, None] & ((history & IS_STOP) != 0), -jnp.inf, logits)


def _draw(logits: jax.Array, batch: SamplingBatch) -> jax.Array:
    """Temperature, top-k, top-p and min-p in transformers' order, then a Gumbel-max draw."""
    random = batch.temperature > 0
    scaled = (logits - logits.max(axis=1, keepdims=True)) / jnp.where(random, batch.temperature, 1)[:, None]
    weights = jnp.exp(scaled)
    depths = lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)  # ordered as the distances to the best are
    kept = _shallowest(depths, jnp.ones_like(weights), batch.top_k.astype(jnp.float32))
    kept_weights = jnp.where(kept, weights, 0)
    kept &= _shallowest(depths, kept_weights, batch.top_p * kept_weights.sum(axis=1))
    kept &= weights >= batch.min_p[:, None]

    def noise(entropy: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(entropy[:2], impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, entropy[2]), entropy[3])
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    drawn = jnp.where(kept, scaled + jax.vmap(noise)(batch.entropy), -jnp.inf)
    return _argmax(jnp.where(random[:, None], drawn, logits))


def _shallowest(depths: jax.Array, masses: jax.Array, target: jax.Array) -> jax.Array:
    """Mask [rows, vocab] of the fewest best tokens whose masses reach `target` [rows]; all where that is 0.

    The cut-off is found bit by bit, which is exact and far cheaper than sorting the vocabulary.
    """

    def refine(index: jax.Array, cutoff: jax.Array) -> jax.Array:
        lower = cutoff - (jnp.int32(1 << 30) >> index.astype(jnp.int32))
        reached = jnp.where(depths <= lower[:, None], masses, 0).sum(axis=1) >= target
        return jnp.where(reached & (target > 0), lower, cutoff)

    everything = jnp.full(len(depths), jnp.iinfo(jnp.int32).max, jnp.int32)
    return depths <= lax.fori_loop(0, jnp.where(target.any(), 31, 0), refine, everything)[:, None]
