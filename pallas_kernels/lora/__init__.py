"""Segmented multi-LoRA: each run of rows gets its own adapter's update."""

import importlib
from types import ModuleType
from typing import Any

import jax

from pallas_kernels import Backend
from pallas_kernels.lora import xla
from pallas_kernels.lora.operands import Bank, Segments

__all__ = ["Bank", "Segments", "add_lora", "plan_lora", "unsupported"]


def _gpu() -> ModuleType:
    return importlib.import_module(f"{__name__}.gpu")  # only when chosen: it needs a recent JAX


def plan_lora(segments: Segments, *, num_rows: int, backend: Backend) -> Any:
    """Split the segments into work items, once for all projections over the same rows."""
    return (xla if backend == "xla" else _gpu()).plan(segments, num_rows=num_rows)


def add_lora(
    y: jax.Array, x: jax.Array, bank: Bank, plan: Any, *, parts: tuple[int, ...], backend: Backend
) -> jax.Array:
    """Return y [rows, out] plus each row's update B·A·x, for x [rows, in].

    `parts` gives the widths of the fused projections, which sum to `out`.
    """
    if backend == "xla":
        return xla.add(y, x, bank, plan, parts=parts)
    return _gpu().add(y, x, bank, plan, parts=parts, backend=backend)


def unsupported(*, in_features: int, parts: tuple[int, ...], rank: int, backend: Backend) -> str | None:
    """Why this version cannot run a projection of this shape, or None if it can."""
    if backend == "xla":
        return None
    return _gpu().unsupported(in_features=in_features, parts=parts, rank=rank)
