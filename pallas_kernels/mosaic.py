"""Building blocks of the Hopper kernels. Each block of their grids is one warpgroup."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # a Pallas reference, or a view of one

TILE_ROWS = 64  # the height of a wgmma
ROW_ALIGNMENT = 8  # a copy to or from swizzled shared memory moves whole groups of this many rows


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def require_bfloat16(**operands: jax.Array) -> None:
    for name, operand in operands.items():
        if operand.dtype != jnp.bfloat16:
            raise TypeError(f"The Hopper kernels take bfloat16, but {name} is {operand.dtype}")


def shared(*shape: int, dtype: Any = jnp.bfloat16, swizzle: int = 128) -> Any:
    """Shared memory laid out for TMA and wgmma. `swizzle`, in bytes, must divide a row."""
    tile = (ROW_ALIGNMENT, swizzle // jnp.dtype(dtype).itemsize)
    transforms = (plgpu.TilingTransform(tile), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _layout(shape: tuple[int, ...]) -> Any:
    """wgmma's register layout for a tile [rows, columns], or for one value per row [rows]."""
    return plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)


def full(shape: tuple[int, ...], value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), _layout(shape))


def indices(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_layout(shape))


def matmul(left: Ref, right: Ref) -> jax.Array:
    """left [64, k] times right [k, n] in float32. On return the wgmma has finished reading both."""

    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]  # waits for the wgmma

    return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, right.shape[1]), jnp.float32))


def copy_out(source: Ref, destination: Ref) -> None:
    """Copy freshly written shared memory to global memory, and wait: it is freed when the block ends."""
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(source, destination)
    plgpu.wait_smem_to_gmem(0)


def pipeline(
    steps: jax.Array | int,
    *,
    stages: int,
    barriers: Ref,
    copies: Callable[[jax.Array, jax.Array], list[tuple[Ref, Ref]]],
    consume: Callable[[jax.Array, jax.Array, Any], Any],
    carry: Any = None,
) -> Any:
    """Fold `consume(step, stage, carry)` over the steps while later steps' operands are being copied.

    `copies(step, stage)` lists a step's (global, shared) pairs; `barriers` has one barrier per stage,
    with one arrival per pair. No tool notices a wgmma that overtakes a copy, so the order is fixed here:
    `consume` runs after its stage's barrier, and the stage is refilled after `consume` returns, by when
    it must have waited for every wgmma that it issued. Every copy that starts is waited for.
    """

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        for source, destination in copies(step, stage):
            plgpu.copy_gmem_to_smem(source, destination, barriers.at[stage])

    def advance(step: jax.Array, carry: Any) -> Any:
        stage = lax.rem(step, stages)
        plgpu.barrier_wait(barriers.at[stage])
        carry = consume(step, stage, carry)
        pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
        return carry

    lax.fori_loop(0, jnp.minimum(steps, stages), lambda step, _: fetch(step, step), None)
    return lax.fori_loop(0, steps, advance, carry)
