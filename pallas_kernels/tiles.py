"""Cutting runs of rows into tiles, with static shapes."""

import jax
import jax.numpy as jnp


def cut_into_tiles(
    lengths: jax.Array, tile_rows: int, max_tiles: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cut runs of `lengths` [runs] rows into tiles of at most `tile_rows`.

    Returns each tile's run [max_tiles], its offset in that run [max_tiles], and the number of live tiles.
    """
    tiles_per_run = (lengths + tile_rows - 1) // tile_rows
    ends = jnp.cumsum(tiles_per_run)
    tile = jnp.arange(max_tiles, dtype=jnp.int32)
    run = jnp.minimum(jnp.searchsorted(ends, tile, side="right", method="compare_all"), len(lengths) - 1)
    return run, (tile - (ends - tiles_per_run)[run]) * tile_rows, ends[-1]
