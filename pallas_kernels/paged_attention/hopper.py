"""Ragged paged attention for Hopper: flash attention over pages that TMA gathers.

The queries of one KV head form a matrix with a row per (token, head of the group), so any group size
fills the 64 rows of a wgmma. A work item is 64 of those rows against one sequence's keys. Rows of
neighbouring sequences that fall into the tile are computed and never read.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import ROW_ALIGNMENT, TILE_ROWS, Ref
from pallas_kernels.paged_attention.batch import RaggedBatch
from pallas_kernels.tiles import cut_into_tiles

BLOCK_KEYS = 64
STAGES = 2
MAX_VALUE_COLUMNS = 128  # a wider running output would spill registers, so wider heads take two blocks
MASKED = -1e30  # finite, so that a row with no visible key gives no NaN

# Per row: the largest score so far, the sum of weights, and the weighted sum of values.
Softmax = tuple[jax.Array, jax.Array, jax.Array]


class Plan(NamedTuple):
    """A step's work items. Row r of an item sees key k if k * group_size <= diagonal + r."""

    sequences: jax.Array  # [items]
    row_groups: jax.Array  # [items] the first query row, over ROW_ALIGNMENT
    diagonals: jax.Array  # [items]
    key_counts: jax.Array  # [items] keys that the last row sees; 0 in unused items
    page_table: jax.Array  # [sequences, max_pages]
    output_rows: jax.Array  # [tokens, group_size] item * 64 + row; -1 for tokens of no sequence


def unsupported(*, head_dim: int, group_size: int, page_size: int) -> str | None:
    """Why the kernel cannot run this shape, or None if it can. Every group size runs."""
    if head_dim not in (64, 128, 256):
        return f"head size {head_dim} is not 64, 128 or 256"
    if page_size != 16:
        return f"page size {page_size} is not 16"
    return None


def plan(batch: RaggedBatch, *, num_tokens: int, group_size: int) -> Plan:
    token_starts, token_ends = batch.query_starts[:-1], batch.query_starts[1:]
    # Tiles start as near to their sequence as a copy allows, so a decoding sequence is one item.
    first_rows = token_starts * group_size // ROW_ALIGNMENT * ROW_ALIGNMENT
    lengths = jnp.where(token_ends > token_starts, token_ends * group_size - first_rows, 0)
    slack = min(len(lengths), num_tokens) * (ROW_ALIGNMENT - 1 + TILE_ROWS - 1)
    max_items = (num_tokens * group_size + slack) // TILE_ROWS
    sequences, offsets, live_items = cut_into_tiles(lengths, TILE_ROWS, max_items)

    rows = first_rows[sequences] + offsets
    diagonals = (batch.kv_lengths - token_ends)[sequences] * group_size + rows
    key_counts = jnp.minimum((diagonals + TILE_ROWS - 1) // group_size + 1, batch.kv_lengths[sequences])

    item_counts = (lengths + TILE_ROWS - 1) // TILE_ROWS
    first_items = jnp.cumsum(item_counts) - item_counts
    tokens = jnp.arange(num_tokens, dtype=jnp.int32)
    owners = jnp.searchsorted(token_ends[:-1], tokens, side="right", method="compare_all")
    token_rows = (first_items * TILE_ROWS - first_rows)[owners] + tokens * group_size
    output_rows = token_rows[:, None] + jnp.arange(group_size, dtype=jnp.int32)
    return Plan(
        sequences=sequences,
        row_groups=rows // ROW_ALIGNMENT,
        diagonals=diagonals,
        key_counts=jnp.where(jnp.arange(max_items) < live_items, key_counts, 0),
        page_table=batch.page_table,
        output_rows=jnp.where(tokens[:, None] < token_ends[-1], output_rows, -1),
    )


@functools.partial(jax.jit, static_argnames="scale")  # traced and lowered once for all layers
def attend(queries: jax.Array, pool: jax.Array, plan: Plan, *, scale: float) -> jax.Array:
    tokens, heads, head_dim = queries.shape
    _, _, kv_heads, page_size, _ = pool.shape
    group_size = heads // kv_heads
    mosaic.require_bfloat16(queries=queries, pool=pool)
    if reason := unsupported(head_dim=head_dim, group_size=group_size, page_size=page_size):
        raise ValueError(f"Hopper paged attention cannot run: {reason}")

    rows = queries.reshape(tokens, kv_heads, group_size, head_dim).swapaxes(0, 1)
    rows = rows.reshape(kv_heads, tokens * group_size, head_dim)
    padding = -tokens * group_size % ROW_ALIGNMENT + TILE_ROWS  # the last tile stays in bounds
    rows = jnp.pad(rows, ((0, 0), (0, padding), (0, 0)))

    items, width = len(plan.sequences), min(head_dim, MAX_VALUE_COLUMNS)
    tiles = plgpu.kernel(
        functools.partial(_attend_item, group_size=group_size, scale=scale),
        out_type=jax.ShapeDtypeStruct((kv_heads, items * TILE_ROWS, head_dim), queries.dtype),
        scratch_types={
            "query_tile": mosaic.shared(TILE_ROWS, head_dim),
            "keys": mosaic.shared(STAGES, BLOCK_KEYS, head_dim),
            "values": mosaic.shared(STAGES, BLOCK_KEYS, width),
            "weights": mosaic.shared(TILE_ROWS, BLOCK_KEYS),
            "query_barrier": plgpu.Barrier(),
            "page_barriers": plgpu.Barrier(num_arrivals=2 * BLOCK_KEYS // page_size, num_barriers=STAGES),
        },
        grid=(items, kv_heads, head_dim // width),
        grid_names=("item", "head", "columns"),
        kernel_name="paged_attention",
    )(rows, pool, plan.sequences, plan.row_groups, plan.diagonals, plan.key_counts, plan.page_table)

    output = tiles.at[:, plan.output_rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return output.swapaxes(0, 1).reshape(queries.shape)


def _attend_item(
    queries: Ref,
    pool: Ref,
    sequences: Ref,
    row_groups: Ref,
    diagonals: Ref,
    key_counts: Ref,
    page_table: Ref,
    output: Ref,
    *,
    query_tile: Ref,
    keys: Ref,
    values: Ref,
    weights: Ref,
    query_barrier: Ref,
    page_barriers: Ref,
    group_size: int,
    scale: float,
) -> None:
    """One item, KV head and slice of the output's columns."""
    item, head = lax.axis_index("item"), lax.axis_index("head")
    page_size, width = pool.shape[-2], values.shape[-1]
    pages_per_block = BLOCK_KEYS // page_size
    columns = pl.ds(lax.axis_index("columns") * width, width)
    key_count = key_counts[item]

    @pl.when(key_count > 0)
    def _() -> None:
        sequence = sequences[item]
        last_keys = lax.div(diagonals[item] + mosaic.indices((TILE_ROWS,), 0), group_size)
        last_page = lax.div(key_count - 1, page_size)

        def copies(block: jax.Array, stage: jax.Array) -> list[tuple[Ref, Ref]]:
            pairs = []
            for index in range(pages_per_block):
                # A barrier expects a fixed number of copies, so a short block repeats its last page.
                page = page_table[sequence, jnp.minimum(block * pages_per_block + index, last_page)]
                places = pl.ds(index * page_size, page_size)
                pairs.append((pool.at[page, 0, head], keys.at[stage, places]))
                pairs.append((pool.at[page, 1, head, :, columns], values.at[stage, places]))
            return pairs

        def consume(block: jax.Array, stage: jax.Array, state: Softmax) -> Softmax:
            largest, total, sums = state
            first_key = block * BLOCK_KEYS

            @pl.when(key_count - first_key < BLOCK_KEYS)
            def _() -> None:
                _clear_rows_from(values.at[stage], key_count - first_key)

            scores = mosaic.matmul(query_tile, keys.at[stage].transpose((1, 0))) * (scale * math.log2(math.e))
            visible = mosaic.indices(scores.shape, 1) <= _across(last_keys - first_key, BLOCK_KEYS)
            scores = jnp.where(visible, scores, MASKED)
            new_largest = jnp.maximum(largest, scores.max(axis=1))
            decay = jnp.exp2(largest - new_largest)
            block_weights = jnp.exp2(scores - _across(new_largest, BLOCK_KEYS))
            total = total * decay + block_weights.sum(axis=1)

            # Through shared memory, as JAX 0.11.2 cannot interpret a wgmma operand in registers.
            weights[...] = block_weights.astype(weights.dtype)
            plgpu.commit_smem()  # shows the weights and the cleared values to the wgmma
            sums = sums * _across(decay, width) + mosaic.matmul(weights, values.at[stage])
            return new_largest, total, sums

        query_rows = pl.ds(row_groups[item] * ROW_ALIGNMENT, TILE_ROWS)
        plgpu.copy_gmem_to_smem(queries.at[head, query_rows], query_tile, query_barrier)
        plgpu.barrier_wait(query_barrier)
        _, total, sums = mosaic.pipeline(
            lax.div(key_count + BLOCK_KEYS - 1, BLOCK_KEYS),
            stages=STAGES,
            barriers=page_barriers,
            copies=copies,
            consume=consume,
            carry=(
                mosaic.full((TILE_ROWS,), MASKED),
                mosaic.full((TILE_ROWS,), 0),
                mosaic.full((TILE_ROWS, width), 0),
            ),
        )
        staging = values.at[0]  # free, now that the pipeline has drained
        staging[...] = (sums * _across(1 / total, width)).astype(staging.dtype)
        mosaic.copy_out(staging, output.at[head, pl.ds(item * TILE_ROWS, TILE_ROWS), columns])


def _across(per_row: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (TILE_ROWS, columns), [0])


def _clear_rows_from(values: Ref, count: jax.Array) -> None:
    """Zero the values past the sequence's end: they may be NaN, which a weight of zero would not hide."""
    values[...] = jnp.where(mosaic.indices(values.shape, 0) < count, values[...], 0)
