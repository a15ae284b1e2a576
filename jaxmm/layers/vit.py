"""The vision transformer block that every tower shares."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmm.layers.basic import LayerNorm, activate
from jaxmm.layers.linear import Linear
from jaxmm.layers.routing import Routing

TowerAttention = Literal["xla", "cudnn"]


@dataclass(frozen=True, kw_only=True)
class ViTConfig:
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    norm_epsilon: float
    activation: str


def full_attention(q: jax.Array, k: jax.Array, v: jax.Array, implementation: TowerAttention) -> jax.Array:
    """Unmasked attention within each crop; all arrays are [crops, patches, heads, head_dim]."""
    if implementation == "cudnn":
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    scores = jnp.einsum("cqhd,ckhd->chqk", q, k, precision="highest", preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype)
    return jnp.einsum("chqk,ckhd->cqhd", weights, v, precision="highest")


class ViTBlock(nnx.Module):
    def __init__(self, config: ViTConfig) -> None:
        width = config.hidden_size
        self.config = config
        self.attention_norm = LayerNorm(width, config.norm_epsilon)
        self.qkv = Linear(width, width, width, width, bias=True)
        self.out = Linear(width, width, bias=True)
        self.mlp_norm = LayerNorm(width, config.norm_epsilon)
        self.up = Linear(width, config.intermediate_size, bias=True)
        self.down = Linear(config.intermediate_size, width, bias=True)

    @partial(jax.jit, static_argnames="attention")  # Traces only one of a tower's blocks.
    def __call__(self, crops: jax.Array, routing: Routing, attention: TowerAttention) -> jax.Array:
        """[crops, patches, hidden] -> the same shape."""
        x = crops.reshape(-1, crops.shape[-1])
        by_head = (*crops.shape[:2], self.config.num_heads, -1)
        q, k, v = (part.reshape(by_head) for part in self.qkv.split(self.attention_norm(x), routing))
        x += self.out(full_attention(q, k, v, attention).reshape(x.shape), routing)
        x += self.down(activate(self.config.activation, self.up(self.mlp_norm(x), routing)), routing)
        return x.reshape(crops.shape)
