"""Paged attention in plain XLA: an online softmax that loops over live query tiles and live blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.paged_attention.batch import AttentionSpec, RaggedBatch
from pallas_kernels.tiles import cut_into_tiles

PREFILL_TILE_ROWS = 64
PREFILL_BLOCK_TOKENS = 128
DECODE_SEQUENCES_AT_ONCE = 16
DECODE_BLOCK_TOKENS = 32  # for that many sequences; fewer take longer blocks
MASKED = -1e30


class Tiles(NamedTuple):
    """Query tiles, each within one sequence, in groups that are attended together."""

    sequences: jax.Array  # [groups, tiles]
    rows: jax.Array  # [groups, tiles, tile_rows]; num_tokens where unused
    positions: jax.Array  # [groups, tiles, tile_rows]; -1 where unused
    live_groups: jax.Array  # []


class Plan(NamedTuple):
    decode: Tiles
    prefill: Tiles
    page_table: jax.Array


def plan(batch: RaggedBatch, *, num_tokens: int, group_size: int) -> Plan:
    return Plan(_decode_tiles(batch, num_tokens), _prefill_tiles(batch, num_tokens), batch.page_table)


def _decode_tiles(batch: RaggedBatch, num_tokens: int) -> Tiles:
    lengths = jnp.where(jnp.diff(batch.query_starts) == 1, batch.kv_lengths, 0)
    at_once = min(DECODE_SEQUENCES_AT_ONCE, len(lengths))
    lengths = jnp.pad(lengths, (0, -len(lengths) % at_once))
    # A group runs as long as its longest sequence, so like lengths go together.
    order = jnp.argsort(-lengths).reshape(-1, at_once)
    live = lengths[order] > 0
    sequences = jnp.where(live, order, 0)
    rows = jnp.where(live, batch.query_starts[sequences], num_tokens)
    return Tiles(sequences, rows[..., None], lengths[order][..., None] - 1, live[:, 0].sum())


def _prefill_tiles(batch: RaggedBatch, num_tokens: int) -> Tiles:
    lengths = jnp.diff(batch.query_starts)
    tile_rows = min(PREFILL_TILE_ROWS, num_tokens)
    max_tiles = num_tokens // tile_rows + len(lengths)
    sequences, offsets, live_tiles = cut_into_tiles(jnp.where(lengths > 1, lengths, 0), tile_rows, max_tiles)
    offsets = offsets[:, None] + jnp.arange(tile_rows)
    live = offsets < lengths[sequences, None]
    rows = jnp.where(live, batch.query_starts[sequences, None] + offsets, num_tokens)
    positions = jnp.where(live, (batch.kv_lengths - lengths)[sequences, None] + offsets, -1)
    return Tiles(sequences[:, None], rows[:, None], positions[:, None], live_tiles)


def attend(queries: jax.Array, pool: jax.Array, plan: Plan, *, spec: AttentionSpec) -> jax.Array:
    out = jnp.zeros((*queries.shape[:2], spec.value_dim or queries.shape[2]), queries.dtype)
    decode_tokens = DECODE_BLOCK_TOKENS * min(4, DECODE_SEQUENCES_AT_ONCE // plan.decode.rows.shape[1])
    for tiles, block_tokens in (plan.decode, decode_tokens), (plan.prefill, PREFILL_BLOCK_TOKENS):
        out = _attend_tiles(out, queries, pool, plan.page_table, tiles, block_tokens, spec)
    return out


def _attend_tiles(
    out: jax.Array,
    queries: jax.Array,
    pool: jax.Array,
    page_table: jax.Array,
    tiles: Tiles,
    block_tokens: int,
    spec: AttentionSpec,
) -> jax.Array:
    """Fill the tiles' rows of `out`. Axes: t tile, h KV head, q query row and head, k key, d head_dim."""
    _, _, kv_heads, page_size, head_dim = pool.shape
    _, num_tiles, tile_rows = tiles.rows.shape
    group_size = queries.shape[1] // kv_heads
    block_pages = max(1, block_tokens // page_size)
    block_tokens = block_pages * page_size

    def product(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(axes, left, right, precision="highest", preferred_element_type=jnp.float32)

    def gather(pages: jax.Array, keys_or_values: int) -> jax.Array:
        block = pool.at[pages[:, None, :], keys_or_values, jnp.arange(kv_heads)[:, None]]
        return block.get(mode="promise_in_bounds").reshape(num_tiles, kv_heads, block_tokens, head_dim)

    def attend_group(group: jax.Array, out: jax.Array) -> jax.Array:
        rows, sequences = tiles.rows[group], tiles.sequences[group]
        positions = jnp.repeat(tiles.positions[group], group_size, axis=1)[:, None, :, None]
        last_positions = positions.max(axis=2, keepdims=True)
        q = queries.at[rows].get(mode="clip").reshape(num_tiles, tile_rows, kv_heads, group_size, head_dim)
        q = q.swapaxes(1, 2).reshape(num_tiles, kv_heads, tile_rows * group_size, head_dim)

        def attend_block(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            weighted, largest, total = carry
            columns = block * block_pages + jnp.arange(block_pages)
            pages = page_table.at[sequences[:, None], columns].get(mode="clip")
            key_positions = block * block_tokens + jnp.arange(block_tokens)
            keys = gather(pages, 0)
            if tile_rows == 1:  # XLA:CPU repacks the right operand, so that should be the small one.
                scores = lax.optimization_barrier(product("thkd,thqd->thkq", keys, q)).swapaxes(2, 3)
            else:
                scores = product("thqd,thkd->thqk", q, keys)
            scores *= spec.scale
            if spec.soft_cap:
                scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap
            visible = key_positions <= positions
            if spec.window:
                visible &= key_positions > positions - spec.window
            scores = jnp.where(visible, scores, MASKED)
            new_largest = jnp.maximum(largest, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
            # A zero weight does not hide a stale NaN, so unused values are masked too.
            values = keys[..., : spec.value_dim] if spec.value_dim else gather(pages, 1)
            values = jnp.where(key_positions[:, None] <= last_positions, values, 0)
            weighted = weighted * decay + product("thqk,thkd->thqd", weights.astype(values.dtype), values)
            return weighted, new_largest, total * decay + weights.sum(axis=-1, keepdims=True)

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = (jnp.zeros((*q.shape[:-1], out.shape[2]), jnp.float32), zeros + MASKED, zeros)
        first_block, last = jnp.int32(0), positions.max()
        if spec.window:
            first_key = jnp.where(positions < 0, last, positions).min() - spec.window + 1
            first_block = jnp.maximum(first_key, 0) // block_tokens
        weighted, _, total = lax.fori_loop(first_block, last // block_tokens + 1, attend_block, start)
        result = (weighted / total).reshape(num_tiles, kv_heads, tile_rows, group_size, -1)
        result = result.swapaxes(1, 2).reshape(num_tiles, tile_rows, *out.shape[1:])
        return out.at[rows].set(result.astype(out.dtype), mode="drop")

    return lax.fori_loop(0, tiles.live_groups, attend_group, out)
