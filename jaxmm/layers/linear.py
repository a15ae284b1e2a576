"""The one adapter-aware linear layer, and the routings that say which adapter each row gets."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmm.layers.basic import abstract_weight
from pallas_kernels import Backend
from pallas_kernels.lora import Bank, Segments, add_lora, plan_lora, unsupported
from pallas_kernels.lora.xla import slot_update


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedRouting:
    """Runs of rows under different adapters, as in a decoder step."""

    plans: dict[str, Any]
    backend: Backend = field(metadata={"static": True})

    @classmethod
    def plan(cls, segments: Segments, num_rows: int, backend: Backend) -> "MixedRouting":
        backends: set[Backend] = {backend, "xla"}
        return cls({each: plan_lora(segments, num_rows=num_rows, backend=each) for each in backends}, backend)

    def add_updates(self, y: jax.Array, x: jax.Array, bank: Bank, parts: tuple[int, ...]) -> jax.Array:
        # An odd width, such as a vocabulary's, sends only its own projection to the twin.
        reason = unsupported(in_features=x.shape[1], parts=parts, rank=bank.b.shape[1], backend=self.backend)
        backend: Backend = "xla" if reason else self.backend
        return add_lora(y, x, bank, self.plans[backend], parts=parts, backend=backend)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UniformRouting:
    """Every row under one adapter, as in a tower call: two plain products."""

    slot: jax.Array  # [] int32; negative for the base model

    def add_updates(self, y: jax.Array, x: jax.Array, bank: Bank, parts: tuple[int, ...]) -> jax.Array:
        def updated(y: jax.Array) -> jax.Array:
            return (y + slot_update(x, bank, self.slot, parts)).astype(y.dtype)

        return jax.lax.cond(self.slot >= 0, updated, lambda y: y, y)


Routing = MixedRouting | UniformRouting

FEW_ROWS = 128


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("ti,oi->to", x, weight, precision="highest")


def _product_weight_first(x: jax.Array, weight: jax.Array) -> jax.Array:
    """XLA:CPU repacks the right operand in every call, so with few rows that should not be the weight."""
    return jax.lax.optimization_barrier(_product(weight, x)).T  # The barrier keeps XLA from swapping back.


class Linear(nnx.Module):
    """One or more of a checkpoint's projections of the same input, fused along the output axis.

    The weight is [out, in], as checkpoints store it. A patch convolution keeps its [out, channels, height,
    width] and takes flattened patches.
    """

    def __init__(self, inputs: int | tuple[int, ...], *parts: int, bias: bool = False) -> None:
        in_shape = (inputs,) if isinstance(inputs, int) else inputs
        self.in_features = math.prod(in_shape)
        self.parts = parts
        self.weight = abstract_weight(sum(parts), *in_shape)
        self.bias = abstract_weight(sum(parts)) if bias else None
        # Set inside a trace only: banks live outside the tree of base weights.
        self.bank: Bank | None = nnx.data(None)

    def __call__(self, x: jax.Array, routing: Routing) -> jax.Array:
        """x [rows, in] -> [rows, out]."""
        weight = self.weight[...].reshape(-1, self.in_features)
        cpu_product = _product_weight_first if len(x) <= FEW_ROWS else _product
        y = jax.lax.platform_dependent(x, weight, cpu=cpu_product, default=_product)
        if self.bias is not None:
            y += self.bias[...]
        return y if self.bank is None else routing.add_updates(y, x, self.bank, self.parts)

    def split(self, x: jax.Array, routing: Routing) -> list[jax.Array]:
        """x [rows, in] -> one [rows, width] for each fused part."""
        return jnp.split(self(x, routing), [sum(self.parts[:n]) for n in range(1, len(self.parts))], axis=1)
