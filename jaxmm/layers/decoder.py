"""The decoder that every family shares, over a ragged batch and a paged KV pool."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmm.layers.basic import Embedding, RMSNorm, activate
from jaxmm.layers.linear import Linear, Routing
from jaxmm.layers.rotary import rotate
from pallas_kernels import Backend
from pallas_kernels.paged_attention import paged_attention


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rotary_frequencies: tuple[float, ...]
    norm_epsilon: float
    activation: str
    attention_bias: bool
    mlp_bias: bool

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    def pool_shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        """One layer's pool. A head's page is contiguous, since kernels copy it whole."""
        return (num_pages, 2, self.num_kv_heads, page_size, self.head_dim)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What a step works out once for all its layers."""

    routing: Routing
    rotation: tuple[jax.Array, jax.Array]
    pages: jax.Array  # [tokens], where each token's key and value go; past the pool for padding
    page_offsets: jax.Array  # [tokens]
    attention_plan: Any
    attention_backend: Backend = field(metadata={"static": True})


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.head_dim = config.head_dim
        self.qkv = Linear(config.hidden_size, queries, keys, keys, bias=config.attention_bias)
        self.out = Linear(queries, config.hidden_size, bias=config.attention_bias)

    def __call__(self, x: jax.Array, pool: jax.Array, step: StepContext) -> tuple[jax.Array, jax.Array]:
        """x [tokens, hidden] -> the same shape, and the pool with this step's keys and values."""
        q, k, v = (part.reshape(len(x), -1, self.head_dim) for part in self.qkv.split(x, step.routing))
        q, k = rotate(q, *step.rotation), rotate(k, *step.rotation)
        # Indexing every axis but the last keeps XLA from transposing, and so copying, the pool.
        places = (
            step.pages[:, None, None],
            jnp.arange(2)[:, None],
            jnp.arange(k.shape[1]),
            step.page_offsets[:, None, None],
        )
        pool = pool.at[places].set(jnp.stack([k, v], axis=1), mode="drop")
        attended = paged_attention(
            q, pool, step.attention_plan, scale=self.head_dim**-0.5, backend=step.attention_backend
        )
        return self.out(attended.reshape(len(x), -1), step.routing), pool


class GatedMLP(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        width = config.intermediate_size
        self.activation = config.activation
        self.gate_up = Linear(config.hidden_size, width, width, bias=config.mlp_bias)
        self.down = Linear(width, config.hidden_size, bias=config.mlp_bias)

    def __call__(self, x: jax.Array, routing: Routing) -> jax.Array:
        gate, up = self.gate_up.split(x, routing)
        return self.down(activate(self.activation, gate) * up, routing)


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.attention_norm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.attention = Attention(config)
        self.mlp_norm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.mlp = GatedMLP(config)

    @jax.jit  # Layers are unrolled, since a scan copies weights and pools; this traces only one of them.
    def __call__(self, x: jax.Array, pool: jax.Array, step: StepContext) -> tuple[jax.Array, jax.Array]:
        attended, pool = self.attention(self.attention_norm(x), pool, step)
        x += attended
        return x + self.mlp(self.mlp_norm(x), step.routing), pool


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nnx.List([DecoderLayer(config) for _ in range(config.num_layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.head = Linear(config.hidden_size, config.vocab_size)

    def __call__(
        self, x: jax.Array, pools: list[jax.Array], step: StepContext
    ) -> tuple[jax.Array, list[jax.Array]]:
        """Embeddings [tokens, hidden] -> final hidden states [tokens, hidden], and each layer's pool."""
        updated = []
        for layer, pool in zip(self.layers, pools, strict=True):
            x, pool = layer(x, pool, step)
            updated.append(pool)
        return self.norm(x), updated
