"""Multi-LoRA in plain XLA: a loop over the live tiles, each of one adapter."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.lora.operands import Bank, Segments
from pallas_kernels.tiles import cut_into_tiles

MIN_TILE_ROWS = 4
MAX_TILE_ROWS = 64


class Plan(NamedTuple):
    starts: jax.Array  # [tiles]
    slots: jax.Array  # [tiles]
    owned_rows: jax.Array  # [tiles, tile_rows] bool: a tile may reach into its neighbours' rows
    live_tiles: jax.Array  # []


def plan(segments: Segments, *, num_rows: int) -> Plan:
    # Small steps are mostly decode, where an adapter has few rows.
    tile_rows = min(max(num_rows // 8, MIN_TILE_ROWS), MAX_TILE_ROWS, num_rows)
    lengths = segments.ends - segments.starts
    segment, offsets, live_tiles = cut_into_tiles(lengths, tile_rows, num_rows // tile_rows + len(lengths))
    first_rows = segments.starts[segment] + offsets
    starts = jnp.minimum(first_rows, num_rows - tile_rows)
    rows = starts[:, None] + jnp.arange(tile_rows)
    owned_rows = (rows >= first_rows[:, None]) & (rows < segments.ends[segment, None])
    return Plan(starts, segments.slots[segment], owned_rows, live_tiles)


def slot_updates(x: jax.Array, bank: Bank, slot: jax.Array, parts: tuple[int, ...]) -> list[jax.Array]:
    """One slot's update B·A·x [rows, width] to each part in float32, for x [rows, in]."""
    rank = bank.b.shape[1]
    shrunk = jnp.einsum("ti,ri->tr", x, bank.a[slot], precision="highest")
    updates = []
    for index, width in enumerate(parts):
        b = lax.dynamic_slice(bank.b, (slot, 0, sum(parts[:index])), (1, rank, width))[0]
        part = shrunk[:, index * rank : (index + 1) * rank]
        updates.append(jnp.dot(part, b, precision="highest", preferred_element_type=jnp.float32))
    return updates


def add(y: jax.Array, x: jax.Array, bank: Bank, plan: Plan, *, parts: tuple[int, ...]) -> jax.Array:
    tile_rows = plan.owned_rows.shape[1]

    def add_tile(tile: jax.Array, y: jax.Array) -> jax.Array:
        start = plan.starts[tile]
        updates = slot_updates(lax.dynamic_slice_in_dim(x, start, tile_rows), bank, plan.slots[tile], parts)
        for index, update in enumerate(updates):
            corner = (start, sum(parts[:index]))
            updated = lax.dynamic_slice(y, corner, update.shape) + jnp.where(
                plan.owned_rows[tile, :, None], update, 0
            )
            y = lax.dynamic_update_slice(y, updated.astype(y.dtype), corner)
        return y

    is_used = (plan.owned_rows.any(axis=1) & (bank.used[plan.slots] > 0)).any()
    return lax.fori_loop(0, jnp.where(is_used, plan.live_tiles, 0), add_tile, y)


def add_by_tile(
    y: jax.Array, x: jax.Array, bank: Bank, plan: Plan, update: Callable[..., jax.Array]
) -> jax.Array:
    """Add `update(x's rows, a, b)` to y [rows, ...] under each row's adapter, for products other than B·A·x.

    All tiles run at once, since on a GPU a loop would wait for the host at every turn.
    """
    rows = plan.starts[:, None] + jnp.arange(plan.owned_rows.shape[1])
    updates = jax.vmap(update)(x[rows], bank.a[plan.slots], bank.b[plan.slots])
    return y.at[jnp.where(plan.owned_rows, rows, len(y))].add(updates.astype(y.dtype), mode="drop")
