"""Segmented multi-LoRA: each run of rows gets its own adapter's update."""

import importlib
from types import ModuleType
from typing import Any

import jax

from pallas_kernels import Backend
from pallas_kernels.lora.operands import Bank, Segments

__all__ = ["Bank", "Segments", "add_lora", "plan_lora", "unsupported"]


def _version(backend: Backend) -> ModuleType:
    return importlib.import_module(f"{__name__}.{backend}")


def plan_lora(segments: Segments, *, num_rows: int, backend: Backend) -> Any:
    """Split the segments into work items, once for all projections over the same rows."""
    return _version(backend).plan(segments, num_rows=num_rows)


def add_lora(
    y: jax.Array, x: jax.Array, bank: Bank, plan: Any, *, parts: tuple[int, ...], backend: Backend
) -> jax.Array:
    """Return y [rows, out] plus each row's update B·A·x, for x [rows, in].

    `parts` gives the widths of the fused projections, which sum to `out`.
    """
    return _version(backend).add(y, x, bank, plan, parts=parts)


def unsupported(*, in_features: int, parts: tuple[int, ...], rank: int, backend: Backend) -> str | None:
    """Why this version cannot run a projection of this shape, or None if it can."""
    if backend == "xla":
        return None
    return _version(backend).unsupported(in_features=in_features, parts=parts, rank=rank)
