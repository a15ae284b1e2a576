"""Compiling the programs of step.py for each bucket, on one device or on several."""

import logging
import math
import time
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxmm.adapters.banks import Banks
from jaxmm.layers.basic import AXIS
from jaxmm.models.family import modules
from jaxmm.runtime.kernels import KernelChoice, Kernels
from jaxmm.runtime.parameters import Flat
from jaxmm.runtime.sharding import Sharding
from jaxmm.runtime.step import run_tower

logger = logging.getLogger(__name__)

# In bfloat16, the default order of operations holds float32 copies of all of a program's weights at once.
CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# The XLA twins read pages and slots in place, by sums of products. These keep such sums in one fused loop
# with their gathers, and keep barriers until after fusion. A tower's softmax is faster without them.
CPU_FUSION_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander",
}


class Call(NamedTuple):
    """A program's arguments. The paths in `banks` start at the module."""

    program: Callable[..., Any]
    module: Flat
    banks: Banks
    state: Any
    batch: Any  # small NumPy arrays, which travel as one
    arrays: tuple[Any, ...]


def _as_words(batch: Any) -> np.ndarray:
    leaves = jax.tree.leaves(batch)
    return np.concatenate([leaf if leaf.dtype == bool else leaf.view(np.int32) for leaf in leaves], axis=None)


def _from_words(words: jax.Array, structure: Any, leaves: tuple[tuple[tuple[int, ...], Any], ...]) -> Any:
    pieces = jnp.split(words, np.cumsum([math.prod(shape) for shape, _ in leaves[:-1]], dtype=int))
    return structure.unflatten(
        (piece != 0 if dtype == np.bool_ else piece.view(dtype)).reshape(shape)
        for piece, (shape, dtype) in zip(pieces, leaves, strict=True)
    )


@partial(jax.jit, static_argnums=range(5), donate_argnames="state")
def _run(
    program: Callable[..., Any],
    kernels: Kernels,
    structure: Any,
    batch_layout: tuple[Any, Any],
    sharding: tuple[Any, tuple[PartitionSpec, ...]] | None,
    weights: list[jax.Array],
    banks: Banks,
    state: Any,
    words: jax.Array,
    arrays: tuple[Any, ...],
) -> Any:
    def on_one_device(
        weights: list[jax.Array], banks: Banks, state: Any, words: jax.Array, arrays: Any
    ) -> Any:
        module = jax.tree.unflatten(structure, weights)
        for path, layer in modules(module).items():
            if path in banks:
                layer.banks = banks[path]
        return program(module, state, _from_words(words, *batch_layout), *arrays, kernels=kernels)

    arguments = (weights, banks, state, words, arrays)
    if sharding is None:
        return on_one_device(*arguments)
    mesh, flat_specs = sharding
    specs = jax.tree.unflatten(jax.tree.structure(arguments), flat_specs)
    outputs = PartitionSpec()
    if program is run_tower:  # data-parallel: each device has a call of its own
        specs, outputs = (*specs[:-1], PartitionSpec(AXIS)), PartitionSpec(AXIS)
    mapped = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=specs, out_specs=(specs[2], outputs), check_vma=False
    )
    return mapped(*arguments)


def lower(call: Call, kernels: Kernels, mesh: Any) -> Any:
    leaves, structure = jax.tree.flatten(call.batch)
    layout = (structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
    arguments = (call.module.leaves, call.banks, call.state, _as_words(call.batch), call.arrays)
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments)]
    specs = tuple(getattr(each, "spec", PartitionSpec()) for each in shardings)
    return _run.lower(
        call.program, kernels, call.module.structure, layout, mesh and (mesh, specs), *arguments
    )


def _known(options: dict[str, str]) -> dict[str, str]:
    """The options only tune, so one that a later XLA has dropped must not stop the engine."""
    return {name: value for name, value in options.items() if _is_known(name, value)}


@cache
def _is_known(name: str, value: str) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        logger.warning("This XLA refuses the option %s, so jaxmm may be slower: %s", name, error)
        return False
    return True


class Programs:
    """Each is compiled at its first use for a bucket, and again after `forget`."""

    def __init__(self, choice: KernelChoice, sharding: Sharding) -> None:
        self._choice, self._mesh = choice, sharding.mesh
        self._on_cpu = sharding.on_cpu
        self.compiled: dict[tuple[Hashable, ...], Any] = {}  # by module, a description, and any variant

    def forget(self, changed_modules: set[str]) -> None:
        if stale := [key for key in self.compiled if key[0] in changed_modules]:
            logger.info(
                "This adapter has new layers, features or a larger rank: programs will be compiled again."
            )
        for key in stale:
            del self.compiled[key]

    def compile(self, key: tuple[Hashable, ...], call: Call) -> Any:
        if key not in self.compiled:
            logger.info("Compiling the %s for %s (kept for later runs)...", *key[:2])
            start = time.perf_counter()
            options = CPU_OPTIONS if call.program is run_tower else CPU_OPTIONS | CPU_FUSION_OPTIONS
            with self._choice.context():
                lowered = lower(call, self._choice.kernels, self._mesh)
                self.compiled[key] = lowered.compile(_known(options) if self._on_cpu else {})
            logger.debug("That took %.1f s.", time.perf_counter() - start)
        return self.compiled[key]

    def run(self, key: tuple[Hashable, ...], call: Call) -> Any:
        """Returns the new state and the outputs, without waiting for either."""
        compiled = self.compile(key, call)
        with self._choice.context():
            return compiled(call.module.leaves, call.banks, call.state, _as_words(call.batch), call.arrays)
