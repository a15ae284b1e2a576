"""Segmented multi-LoRA for Hopper: a shrink kernel (x·Aᵀ) and an expand kernel (y += hidden·B).

Rows are cut into aligned tiles of 64, and a work item is the part of one segment in one tile. An item
multiplies its whole tile, and its own rows are then selected, never multiplied by a mask, so an adapter
that overflows cannot reach other rows.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.lora.operands import Bank, Segments
from pallas_kernels.mosaic import ROW_ALIGNMENT, TILE_ROWS, Ref
from pallas_kernels.tiles import cut_into_tiles

BLOCK_INPUTS = 64
SHRINK_STAGES = 4
EXPAND_STAGES = 2
MAX_SPLITS = 16
BLOCKS_TO_FILL_CHIP = 132  # an H100's multiprocessors


class Plan(NamedTuple):
    """The work items, in row order."""

    tiles: jax.Array  # [items]; one past the last tile in unused items
    slots: jax.Array  # [items]
    starts: jax.Array  # [items] the segment's first row, relative to the tile's
    ends: jax.Array  # [items] likewise
    first_items: jax.Array  # [tiles + 1] cumulative
    row_items: jax.Array  # [rows] each row's item; -1 for base-model rows


def unsupported(*, in_features: int, parts: tuple[int, ...], rank: int) -> str | None:
    """Why the kernels cannot run this projection, or None if they can."""
    if rank not in (16, 32, 64, 128, 256):
        return f"rank {rank} is not a power of two from 16 to 256"
    if len(parts) > 3:
        return f"{len(parts)} fused projections are more than 3"
    for width in (in_features, *parts):
        if width % 64:
            return f"width {width} is not a multiple of 64"
    return None


def plan(segments: Segments, *, num_rows: int) -> Plan:
    num_tiles = pl.cdiv(num_rows, TILE_ROWS)
    first_tiles = segments.starts // TILE_ROWS
    last_tiles = (segments.ends - 1) // TILE_ROWS
    item_counts = jnp.where(segments.ends > segments.starts, last_tiles - first_tiles + 1, 0)
    # Each item after the first begins at a new tile or a new segment.
    max_items = num_tiles + min(len(item_counts), num_rows) - 1
    owners, offsets, live_items = cut_into_tiles(item_counts, 1, max_items)
    tiles = jnp.where(jnp.arange(max_items) < live_items, first_tiles[owners] + offsets, num_tiles)

    rows = jnp.arange(num_rows, dtype=jnp.int32)[:, None]
    inside = (segments.starts <= rows) & (rows < segments.ends)
    row_items = jnp.cumsum(item_counts) - item_counts + rows // TILE_ROWS - first_tiles
    return Plan(
        tiles=tiles,
        slots=segments.slots[owners],
        starts=segments.starts[owners] - tiles * TILE_ROWS,
        ends=segments.ends[owners] - tiles * TILE_ROWS,
        first_items=jnp.searchsorted(tiles, jnp.arange(num_tiles + 1), method="compare_all"),
        row_items=jnp.where(inside, row_items, -1).max(axis=1),
    )


@functools.partial(jax.jit, static_argnames="parts")  # traced and lowered once for all layers
def add(y: jax.Array, x: jax.Array, bank: Bank, plan: Plan, *, parts: tuple[int, ...]) -> jax.Array:
    num_rows, in_features = x.shape
    rank = bank.b.shape[1]
    mosaic.require_bfloat16(y=y, x=x, a=bank.a, b=bank.b)
    if reason := unsupported(in_features=in_features, parts=parts, rank=rank):
        raise ValueError(f"Hopper LoRA cannot run: {reason}")

    # A bucket below one tile copies only the rows that it has; the rest of the tile is never read back.
    height = min(TILE_ROWS, mosaic.round_up(num_rows, ROW_ALIGNMENT))
    padding = ((0, -num_rows % height), (0, 0))
    partial_sums = _shrink(jnp.pad(x, padding), bank.a, plan, height)
    own_sums = partial_sums.at[plan.row_items, :, jnp.arange(num_rows) % TILE_ROWS].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )
    hidden = jnp.pad(own_sums.sum(axis=1).astype(x.dtype), padding)
    hidden = hidden.reshape(-1, len(parts), rank).swapaxes(0, 1)
    return _expand(jnp.pad(y, padding), hidden, bank.b, plan, parts, height)[:num_rows]


def _count_splits(input_blocks: int, blocks_per_split: int) -> int:
    """Into how many equal parts to cut the contraction, so that few rows still fill the chip."""
    most = min(MAX_SPLITS, input_blocks // SHRINK_STAGES, BLOCKS_TO_FILL_CHIP // blocks_per_split)
    return max((count for count in range(1, most + 1) if input_blocks % count == 0), default=1)


def _shrink(x: jax.Array, a: jax.Array, plan: Plan, height: int) -> jax.Array:
    """Each item's tile times its slot's A, as partial sums [items, splits, height, parts * rank]."""
    items, ranks = len(plan.tiles), a.shape[1]
    width = ranks if ranks <= 192 else 128
    input_blocks = x.shape[1] // BLOCK_INPUTS
    splits = _count_splits(input_blocks, len(x) // height * (ranks // width))
    steps = input_blocks // splits

    def kernel(
        x: Ref,
        a: Ref,
        tiles: Ref,
        slots: Ref,
        output: Ref,
        x_blocks: Ref,
        a_blocks: Ref,
        sums: Ref,
        barriers: Ref,
    ) -> None:
        item, split = lax.axis_index("item"), lax.axis_index("split")
        columns = pl.ds(lax.axis_index("ranks") * width, width)
        tile = tiles[item]

        @pl.when(tile < x.shape[0] // height)
        def _() -> None:
            slot = slots[item]

            def copies(step: jax.Array, stage: jax.Array) -> list[tuple[Ref, Ref]]:
                inputs = pl.ds((split * steps + step) * BLOCK_INPUTS, BLOCK_INPUTS)
                return [
                    (x.at[pl.ds(tile * height, height), inputs], x_blocks.at[stage, :height]),
                    (a.at[slot, columns, inputs], a_blocks.at[stage]),
                ]

            def contract(accumulator: Ref) -> jax.Array:
                def consume(step: jax.Array, stage: jax.Array, carry: None) -> None:
                    plgpu.wgmma(accumulator, x_blocks.at[stage], a_blocks.at[stage].transpose((1, 0)))
                    plgpu.wgmma_wait(0)

                mosaic.pipeline(
                    steps, stages=SHRINK_STAGES, barriers=barriers, copies=copies, consume=consume
                )
                return accumulator[...]

            sums[...] = pl.run_scoped(contract, plgpu.ACC((TILE_ROWS, width), jnp.float32))
            mosaic.copy_out(sums.at[:height], output.at[item, split, :, columns])

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((items, splits, height, ranks), jnp.float32),
        scratch_types=[
            mosaic.shared(SHRINK_STAGES, TILE_ROWS, BLOCK_INPUTS),
            mosaic.shared(SHRINK_STAGES, width, BLOCK_INPUTS),
            mosaic.shared(TILE_ROWS, width, dtype=jnp.float32, swizzle=math.gcd(128, 4 * width)),
            plgpu.Barrier(num_arrivals=2, num_barriers=SHRINK_STAGES),
        ],
        grid=(items, splits, ranks // width),
        grid_names=("item", "split", "ranks"),
        kernel_name="lora_shrink",
    )(x, a, plan.tiles, plan.slots)


def _expand(
    y: jax.Array, hidden: jax.Array, b: jax.Array, plan: Plan, parts: tuple[int, ...], height: int
) -> jax.Array:
    """Add hidden [parts, rows, rank] times each row's B to y, in place. One block owns each tile of y."""
    rank = b.shape[1]
    width = math.gcd(128, *parts)  # no block straddles two parts
    swizzle = min(128, 2 * rank)

    def kernel(
        y: Ref,
        hidden: Ref,
        b: Ref,
        first_items: Ref,
        slots: Ref,
        starts: Ref,
        ends: Ref,
        y_tile: Ref,
        hidden_tile: Ref,
        b_blocks: Ref,
        y_barrier: Ref,
        hidden_barrier: Ref,
        b_barriers: Ref,
    ) -> None:
        tile, first_column = lax.axis_index("tile"), lax.axis_index("columns") * width
        rows, columns = pl.ds(tile * height, height), pl.ds(first_column, width)
        first_item = first_items[tile]
        item_count = first_items[tile + 1] - first_item

        def copies(step: jax.Array, stage: jax.Array) -> list[tuple[Ref, Ref]]:
            return [(b.at[slots[first_item + step], :, columns], b_blocks.at[stage])]

        def consume(step: jax.Array, stage: jax.Array, update: jax.Array) -> jax.Array:
            row = mosaic.indices(update.shape, 0)
            own = (row >= starts[first_item + step]) & (row < ends[first_item + step])
            return jnp.where(own, mosaic.matmul(hidden_tile, b_blocks.at[stage]), update)

        @pl.when(item_count > 0)
        def _() -> None:
            part = sum((first_column >= end).astype(jnp.int32) for end in itertools.accumulate(parts))
            plgpu.copy_gmem_to_smem(hidden.at[part, rows], hidden_tile.at[:height], hidden_barrier)
            plgpu.copy_gmem_to_smem(y.at[rows, columns], y_tile.at[:height], y_barrier)
            plgpu.barrier_wait(hidden_barrier)
            update = mosaic.pipeline(
                item_count,
                stages=EXPAND_STAGES,
                barriers=b_barriers,
                copies=copies,
                consume=consume,
                carry=mosaic.full((TILE_ROWS, width), 0),
            )
            plgpu.barrier_wait(y_barrier)
            y_tile[...] = (y_tile[...].astype(jnp.float32) + update).astype(y_tile.dtype)
            mosaic.copy_out(y_tile.at[:height], y.at[rows, columns])

    result = jax.new_ref(y)
    plgpu.kernel(
        kernel,
        scratch_types=[
            mosaic.shared(TILE_ROWS, width),
            mosaic.shared(TILE_ROWS, rank, swizzle=swizzle),
            mosaic.shared(EXPAND_STAGES, rank, width, swizzle=swizzle),
            plgpu.Barrier(),
            plgpu.Barrier(),
            plgpu.Barrier(num_barriers=EXPAND_STAGES),
        ],
        grid=(len(y) // height, y.shape[1] // width),
        grid_names=("tile", "columns"),
        kernel_name="lora_expand",
    )(result, hidden, b, plan.first_items, plan.slots, plan.starts, plan.ends)
    return jax.freeze(result)
