"""The memory plan: the dtype, and how many KV pages fit beside weights, banks and workspace."""

import logging
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxmm.adapters.banks import bank_values
from jaxmm.errors import InputError
from jaxmm.models.family import Model, linears
from jaxmm.options import Options
from jaxmm.runtime.device import memory_share
from jaxmm.scheduling.sequence import PAGE_SIZE, pages_for

logger = logging.getLogger(__name__)

# A CPU's memory is shared with everything else, so the pool takes more only for one whole sequence.
CPU_POOL_BYTES = 2**30


class MemoryPlan(NamedTuple):
    dtype: np.dtype
    num_pages: int
    page_bytes: int  # over all layers
    bank_bytes: int  # the most that the banks may grow to
    max_model_len: int
    max_crops: int  # in one tower call


def free_bytes(device: Any, utilization: float) -> int:
    stats = device.memory_stats() if device.platform != "cpu" else None
    if not stats or not stats.get("bytes_limit"):
        return int(psutil.virtual_memory().available * utilization)
    limit = stats["bytes_limit"] * min(1, utilization / (memory_share() or utilization))
    return int(limit - stats["bytes_in_use"])


def plan_memory(model: Model, options: Options, *, free: int, on_cpu: bool, lora_rank: int) -> MemoryPlan:
    """Plan for an abstract model, leaving room for banks of `lora_rank` on every linear layer."""
    config = model.decoder.config
    max_model_len = options.max_model_len or config.max_positions
    if max_model_len > config.max_positions:
        raise InputError(
            f"max_model_len is {max_model_len}, but this model has {config.max_positions} positions."
        )
    max_crops = max(1, options.step_tokens(on_cpu) // model.tower.patches_per_crop) if model.tower else 0
    weights = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(model))
    weights -= model.tied_head * config.vocab_size * config.hidden_size
    layers = linears(model)
    banks = bank_values(layers, dict.fromkeys(layers, lora_rank), options.max_loras)
    values = weights + banks
    workspace = _workspace_bytes(model, options, on_cpu, max_crops)

    auto = "float32" if on_cpu and 4 * values + workspace + CPU_POOL_BYTES <= free else "bfloat16"
    dtype = jnp.dtype(auto if options.dtype == "auto" else options.dtype)
    page_bytes = config.num_layers * math.prod(config.pool_shape(1, PAGE_SIZE)) * dtype.itemsize
    one_sequence = pages_for(max_model_len)
    fixed = values * dtype.itemsize + workspace
    if options.kv_cache_memory_bytes:
        num_pages = options.kv_cache_memory_bytes // page_bytes
        way_out = "Raise kv_cache_memory_bytes"
    else:
        num_pages = max(0, free - fixed) // page_bytes
        if on_cpu:
            wanted = min(CPU_POOL_BYTES // page_bytes, one_sequence * options.max_num_seqs)
            num_pages = min(num_pages, max(one_sequence, wanted))
        way_out = (
            f"Weights, adapter banks and workspace take {fixed / 2**30:.1f} of {free / 2**30:.1f} GiB. "
            "Raise gpu_memory_utilization, or lower max_loras, max_lora_rank or max_num_batched_tokens"
        )
    if num_pages < one_sequence:
        tokens = num_pages * PAGE_SIZE
        if options.max_model_len or not tokens:
            raise InputError(
                f"The KV pool holds {tokens} tokens, but max_model_len is {max_model_len}. {way_out}."
            )
        logger.warning("max_model_len is lowered from %d to the %d tokens that fit.", max_model_len, tokens)
        max_model_len = tokens
    bank_bytes = banks * dtype.itemsize + max(0, free - fixed - num_pages * page_bytes)
    return MemoryPlan(dtype, num_pages, page_bytes, bank_bytes, max_model_len, max_crops)


def _workspace_bytes(model: Model, options: Options, on_cpu: bool, max_crops: int) -> int:
    """A generous estimate of the temporary memory of the largest step or tower call, all in float32."""
    config = model.decoder.config
    values = options.step_tokens(on_cpu) * (4 * config.intermediate_size + 8 * config.hidden_size)
    values += 8 * max(options.max_num_seqs, 64) * config.vocab_size
    if tower := model.tower:
        vit, patches = tower.config, tower.patches_per_crop
        per_patch = 2 * vit.num_heads * patches + 2 * vit.intermediate_size + 8 * vit.hidden_size
        values = max(values, max_crops * patches * per_patch)
    return 4 * (values + options.max_num_seqs * config.vocab_size)
