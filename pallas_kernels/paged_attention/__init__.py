"""Causal attention of a ragged batch over a paged pool of keys and values."""

import importlib
from types import ModuleType
from typing import Any

import jax

from pallas_kernels import Backend
from pallas_kernels.paged_attention.batch import AttentionSpec, RaggedBatch

__all__ = ["AttentionSpec", "RaggedBatch", "paged_attention", "plan_attention", "unsupported"]


def _version(backend: Backend) -> ModuleType:
    return importlib.import_module(f"{__name__}.{backend}")


def plan_attention(batch: RaggedBatch, *, num_tokens: int, group_size: int, backend: Backend) -> Any:
    """Split a step into work items, once for all layers. `group_size` is query heads per KV head."""
    return _version(backend).plan(batch, num_tokens=num_tokens, group_size=group_size)


def paged_attention(
    queries: jax.Array, pool: jax.Array, plan: Any, *, spec: AttentionSpec, backend: Backend
) -> jax.Array:
    """Attend each query to its sequence's positions up to its own.

    queries: [tokens, heads, head_dim]; consecutive heads share a KV head.
    pool: [pages, 2, kv_heads, page_size, head_dim], keys then values. Unused places may hold NaN.
        For latent attention it is [pages, 1, 1, page_size, head_dim].
    Returns [tokens, heads, value_dim or head_dim], with zeros in the rows of no sequence.
    """
    return _version(backend).attend(queries, pool, plan, spec=spec)


def unsupported(*, head_dim: int, group_size: int, page_size: int, backend: Backend) -> str | None:
    """Why this version cannot run attention of this shape, or None if it can."""
    if backend == "xla":
        return None
    return _version(backend).unsupported(head_dim=head_dim, group_size=group_size, page_size=page_size)
