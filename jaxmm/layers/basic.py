"""Embeddings, norms and activations."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

# Under the names that Hugging Face configs use.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
}


def abstract_weight(*shape: int) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def activate(name: str, x: jax.Array) -> jax.Array:
    return ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)


class Embedding(nnx.Module):
    def __init__(self, rows: int, width: int) -> None:
        self.weight = abstract_weight(rows, width)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """ids [tokens] -> [tokens, width]."""
        return self.weight[...][ids]


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = abstract_weight(width)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + self.epsilon)
        return (wide * self.weight[...]).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = abstract_weight(width)
        self.bias = abstract_weight(width)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = jax.nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon, algorithm="stable")
        return (wide * self.weight[...] + self.bias[...]).astype(x.dtype)
