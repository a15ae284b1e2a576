"""Interprets and compiles the Hopper kernels with no GPU. All use of JAX's internals is in this file."""

import contextlib
import io
import os
import re
import sys
import tempfile
import warnings
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import io_callback

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.9
  memory_bandwidth: 3000000000000 l2_cache_size: 52428800 device_memory_size: 80000000000
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA H100"
"""

NEEDS_KERNELS = [
    pytest.mark.kernels,
    pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2 or newer"),
]


@contextlib.contextmanager
def no_races():
    """Fail if a kernel interpreted inside races. Some JAX versions raise, and others only print."""
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            # Rows of a tile that are never read may multiply NaN.
            warnings.filterwarnings("ignore", "invalid value encountered in matmul")
            yield
            jax.effects_barrier()
    finally:
        interpret_pallas_call.reset_gpu_interpret_mode_state()  # a failed kernel leaves its state behind
    assert "RACE DETECTED" not in printed.getvalue(), printed.getvalue()


@contextlib.contextmanager
def interpreted():
    from pallas_kernels.interpreter import interpret_kernels

    with no_races(), interpret_kernels():
        yield


@contextlib.contextmanager
def recorded_kernels():
    """Yield a list that gets the name of each kernel as the interpreter finishes running it."""
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as module

    names, interpret = [], module.interpret_pallas_call

    def record(*args, mesh, **kwargs):
        outputs = interpret(*args, mesh=mesh, **kwargs)
        io_callback(lambda: names.append(mesh.kernel_name), None, ordered=True)
        return outputs

    jax.clear_caches()
    with mock.patch.object(module, "interpret_pallas_call", record):
        yield names


class KernelReport(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int


@contextlib.contextmanager
def _redirect_native_output(file):
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


@contextlib.contextmanager
def _without_compilation_cache():
    from jax._src import compilation_cache, config

    with config.enable_compilation_cache(False):
        compilation_cache.reset_cache()  # JAX remembers whether it uses the cache
        try:
            yield
        finally:
            compilation_cache.reset_cache()


def compile_for_sm90(function, *args, **static):
    """Compile for an H100 from the arguments' shapes. Returns the executable and ptxas' reports."""
    from jax.experimental import topologies

    if sys.platform != "linux":
        pytest.skip("JAX's CUDA compiler exists only for Linux")
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    with (
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"),
        _without_compilation_cache(),  # a cached program would have no report
        tempfile.TemporaryFile("w+") as log,
    ):
        lowered = (function if hasattr(function, "lower") else jax.jit(function)).lower(*shapes, **static)
        with _redirect_native_output(log):
            compiled = lowered.compile()
        log.seek(0)
        reports = re.findall(
            r"properties for (\w+)_mosaic_gpu_kernel\s.*?(\d+) bytes spill stores.*?Used (\d+) registers",
            log.read(),
            re.DOTALL,
        )
    return compiled, [KernelReport(name, int(registers), int(spills)) for name, spills, registers in reports]
