"""The programs that run on the device. Shapes are static; all else is data.

Each takes the model as flat leaves and a static structure, since flattening modules takes milliseconds.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmm.layers.decoder import StepContext
from jaxmm.layers.linear import MixedRouting, UniformRouting
from jaxmm.layers.rotary import rotation
from jaxmm.models.family import Model, linears
from jaxmm.runtime.kernels import Kernels
from jaxmm.runtime.sampling import SamplingBatch, Scores, sample, score
from pallas_kernels.lora import Bank, Segments
from pallas_kernels.paged_attention import RaggedBatch, plan_attention

Banks = dict[str, Bank]


class StepState(NamedTuple):
    """Donated to each step, and updated in place."""

    pools: list[jax.Array]  # one for each layer
    history: jax.Array  # [seats, vocab]


class StepBatch(NamedTuple):
    token_ids: jax.Array  # [tokens]
    positions: jax.Array  # [tokens]
    pages: jax.Array  # [tokens]; past the pool for padding
    page_offsets: jax.Array  # [tokens]
    is_image: jax.Array  # [tokens]
    image_features: jax.Array  # [tokens, hidden]
    ragged: RaggedBatch
    token_segments: Segments
    sequence_segments: Segments  # for the head, which sees each sequence's last token
    sampling: SamplingBatch


def _assemble(structure: Any, weights: list[jax.Array], banks: Banks) -> Model:
    model = jax.tree.unflatten(structure, weights)
    for path, linear in linears(model).items():
        linear.bank = banks.get(path)
    return model


@partial(jax.jit, static_argnames=("structure", "kernels"), donate_argnames="state")
def run_step(
    weights: list[jax.Array],
    banks: Banks,
    state: StepState,
    batch: StepBatch,
    *,
    structure: Any,
    kernels: Kernels,
) -> tuple[StepState, Scores, jax.Array]:
    """Run prefill and decode tokens together. Also returns the final hidden states [tokens, hidden]."""
    decoder = _assemble(structure, weights, banks).decoder
    num_tokens = len(batch.token_ids)
    context = StepContext(
        routing=MixedRouting.plan(batch.token_segments, num_tokens, kernels.lora),
        rotation=rotation(batch.positions, decoder.config.rotary_frequencies),
        pages=batch.pages,
        page_offsets=batch.page_offsets,
        attention_plan=plan_attention(
            batch.ragged,
            num_tokens=num_tokens,
            group_size=decoder.config.group_size,
            backend=kernels.attention,
        ),
        attention_backend=kernels.attention,
    )
    x = jnp.where(batch.is_image[:, None], batch.image_features, decoder.embedding(batch.token_ids))
    hidden, pools = decoder(x, state.pools, context)
    last = hidden[jnp.maximum(batch.ragged.query_starts[1:] - 1, 0)]
    logits = decoder.head(last, MixedRouting.plan(batch.sequence_segments, len(last), kernels.lora))
    scores, history = sample(logits.astype(jnp.float32), state.history, batch.sampling)
    return StepState(pools, history), scores, hidden


@partial(jax.jit, static_argnames="structure")
def score_prompt(
    weights: list[jax.Array],
    banks: Banks,
    hidden: jax.Array,
    targets: jax.Array,
    slot: jax.Array,
    *,
    structure: Any,
) -> Scores:
    """Log-probabilities of `targets` [rows] after the hidden states [rows, hidden] of one sequence."""
    logits = _assemble(structure, weights, banks).decoder.head(hidden, UniformRouting(slot))
    return score(logits.astype(jnp.float32), targets, jnp.bool_(True))


@partial(jax.jit, static_argnames=("structure", "kernels"))
def run_tower(
    weights: list[jax.Array],
    banks: Banks,
    pixels: jax.Array,
    slot: jax.Array,
    *,
    structure: Any,
    kernels: Kernels,
) -> jax.Array:
    """pixels [crops, ...] -> features [crops, features_per_crop, hidden], under one adapter."""
    tower = _assemble(structure, weights, banks).tower
    assert tower is not None
    return tower(pixels, UniformRouting(slot), kernels.tower)


@partial(jax.jit, donate_argnums=0)
def write_row(arrays: Any, index: jax.Array, rows: Any) -> Any:
    """Overwrite one row of each array of a tree, in place."""
    return jax.tree.map(
        lambda array, row: jax.lax.dynamic_update_index_in_dim(array, row, index, 0), arrays, rows
    )
