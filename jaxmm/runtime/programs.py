"""Compiling programs, now or in the background, and running them on one device or on several."""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxmm.runtime.kernels import KernelChoice, Kernels
from jaxmm.runtime.shapes import Program, Shapes

logger = logging.getLogger(__name__)

# In bfloat16, the default order of operations holds float32 copies of all of a program's weights at once.
CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# The XLA versions read pages and slots in place, by sums of products. These keep such sums in one fused loop
# with their gathers, and keep barriers until after fusion. A tower's softmax is faster without them.
CPU_FUSION_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander",
}
# For few rows, XLA's own products take two launches each. A fused slice would cut a step's CUDA graph.
GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_dynamic_slice_fusion": False}
COMPILERS = min(4, os.cpu_count() or 1)


@partial(jax.jit, static_argnums=range(5), donate_argnames="state")
def _run(
    function: Callable[..., Any],
    kernels: Kernels,
    structure: Any,
    batch_layout: tuple[Any, tuple[Any, ...]],
    sharding: tuple[Any, tuple[PartitionSpec, ...]] | None,
    leaves: list[jax.Array],
    state: Any,
    words: jax.Array,
    arrays: tuple[Any, ...],
) -> Any:
    def on_one_device(leaves: list[jax.Array], state: Any, words: jax.Array, arrays: Any) -> Any:
        batch, fields = batch_layout
        pieces = jnp.split(words, np.cumsum([math.prod(shape) for shape, _ in fields[:-1]], dtype=int))
        values = (
            each.view(dtype).reshape(shape) for each, (shape, dtype) in zip(pieces, fields, strict=True)
        )
        return function(structure.unflatten(leaves), state, batch.unflatten(values), *arrays, kernels=kernels)

    arguments = (leaves, state, words, arrays)
    if sharding is None:
        return on_one_device(*arguments)
    specs = jax.tree.unflatten(jax.tree.structure(arguments), sharding[1])
    out_specs = (specs[1], PartitionSpec())
    mapped = jax.shard_map(
        on_one_device, mesh=sharding[0], in_specs=specs, out_specs=out_specs, check_vma=False
    )
    return mapped(*arguments)


def lower(program: Program, shapes: Shapes, kernels: Kernels) -> Any:
    function, batch, arguments = shapes.of(program)
    fields, structure = jax.tree.flatten(batch)
    layout = (structure, tuple((each.shape, each.dtype) for each in fields))
    # A bank may have been donated since, but it still knows its shape.
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in program.module.leaves]
    mesh = shapes.sharding.mesh
    sharding = mesh and (mesh, tuple(each.sharding.spec for each in jax.tree.leaves((leaves, arguments))))
    return _run.lower(function, kernels, program.module.structure, layout, sharding, leaves, *arguments)


@cache
def _is_known(name: str, value: str | bool) -> bool:
    """The options only tune, so one that a later XLA has dropped must not stop the engine."""
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        logger.warning("This XLA refuses the option %s, so jaxmm may be slower: %s", name, error)
        return False
    return True


class Programs:
    def __init__(self, shapes: Shapes, choice: KernelChoice) -> None:
        self._shapes, self._choice = shapes, choice
        self.compiled: dict[tuple[Any, ...], Any] = {}
        self._compiling: dict[tuple[Any, ...], Future[None]] = {}
        self._checking_options = threading.Lock()
        self._compilers = ThreadPoolExecutor(COMPILERS, thread_name_prefix="jaxmm-compiler")

    def run(self, program: Program, state: Any, words: Any, *arrays: Any) -> Any:
        """Returns the new state and the outputs, without waiting for either."""
        if (key := program.key) not in self.compiled:
            self.compile([program])
        with self._choice.context():
            return self.compiled[key](program.module.leaves, state, words, arrays)

    def compile(self, programs: Iterable[Program]) -> None:
        """Compile side by side, and wait."""
        futures = {each.key: self._start(each) for each in programs if each.key not in self.compiled}
        try:
            for future in futures.values():
                future.result()
        except BaseException:
            for key, future in futures.items():
                if future.cancel() or future.done():
                    self._compiling.pop(key, None)
            raise

    def are_ready(self, programs: Iterable[Program]) -> bool:
        """Whether `run` would not wait for any. Those that are missing are compiled in the background."""
        return all([each.key in self.compiled or self._start(each).done() for each in programs])  # noqa: C419

    def choose(self, options: Iterable[list[Program]], hurried: bool) -> list[Program]:
        """The first option. If `hurried`, the first that is compiled, while the very first compiles."""
        best = next(options := iter(options))
        if not hurried or self.are_ready(best):
            return best
        return next((each for each in options if all(x.key in self.compiled for x in each)), best)

    def forget(self, signatures: set[int]) -> None:
        for key in [key for key in list(self.compiled) if key[-1] in signatures]:
            del self.compiled[key]

    def _start(self, program: Program) -> Future[None]:
        future = self._compiling.get(program.key)
        if future is None or (future.done() and not future.exception()):
            future = self._compiling[program.key] = self._compilers.submit(self._compile, program)
        return future

    def _compile(self, program: Program) -> None:
        logger.info("Compiling the %s for a bucket of %d (kept for later runs)...", *program[:2])
        on_cpu = CPU_OPTIONS if program.kind == "tower" else CPU_OPTIONS | CPU_FUSION_OPTIONS
        wanted = on_cpu if self._shapes.sharding.on_cpu else GPU_OPTIONS
        with self._checking_options:  # so that each is warned of once
            options = {name: value for name, value in wanted.items() if _is_known(name, value)}
        with self._choice.context():
            self.compiled[program.key] = lower(program, self._shapes, self._choice.kernels).compile(options)
