"""Single operations against float64, timed beside plain XLA."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from gpu_checks.cases import TOLERANCE, AttentionCase, LoraCase, row_error
from gpu_checks.supervisor import Outcome
from jaxmm.layers.vit import TowerAttention, full_attention

TIMED_SECONDS = 0.2


def verdict(error: float, limit: float) -> Outcome:
    if not math.isfinite(error):  # JSON has no NaN
        return {"status": "failed", "limit": limit, "note": "the output is not finite"}
    return {"status": "passed" if error <= limit else "failed", "error": error, "limit": limit}


def _milliseconds(call: Callable[[], jax.Array]) -> float:
    """The time of one call among many queued back to back."""

    def seconds_each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            output = call()
        output.block_until_ready()
        return (time.perf_counter() - start) / calls

    call().block_until_ready()  # compiles
    once = seconds_each(1)
    return 1000 * (once if once > TIMED_SECONDS else seconds_each(min(100, int(TIMED_SECONDS / once))))


def check_kernel(case: AttentionCase | LoraCase, *, interpret: bool) -> Outcome:
    from pallas_kernels.interpreter import interpret_kernels  # an old JAX fails this check, not the script

    operands = case.operands()
    run = partial(case.run, *jax.device_put(operands))
    with interpret_kernels() if interpret else contextlib.nullcontext():
        output = np.asarray(run(backend="hopper"))
        outcome = verdict(row_error(output, case.reference(*operands)), TOLERANCE[case.dtype])
        outcome["ms"] = _milliseconds(partial(run, backend="hopper"))
        if np.asarray(run(backend="hopper")).tobytes() != output.tobytes():
            outcome |= {"status": "failed", "note": "two runs differ, which points to a race"}
    return outcome | {"xla_ms": _milliseconds(partial(run, backend="xla"))}


def check_tower_attention(shape: tuple[int, int, int, int], implementation: TowerAttention) -> Outcome:
    """`shape` is [crops, patches, heads, head_dim]."""
    operands = np.random.default_rng(0).standard_normal((3, *shape), np.float32).astype(jnp.bfloat16)
    queries, keys, values = operands.astype(np.float64).swapaxes(2, 3)
    weights = np.exp(queries @ keys.swapaxes(2, 3) / math.sqrt(shape[-1]))
    expected = (weights @ values / weights.sum(axis=-1, keepdims=True)).swapaxes(1, 2)
    run = partial(jax.jit(full_attention, static_argnums=3), *jax.device_put(list(operands)))
    return verdict(row_error(run(implementation), expected), TOLERANCE["bfloat16"]) | {
        "ms": _milliseconds(partial(run, implementation)),
        "xla_ms": _milliseconds(partial(run, "xla")),
    }
