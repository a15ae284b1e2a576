"""Runs the Hopper kernels on a CPU, in Pallas' GPU interpreter."""

from contextlib import AbstractContextManager

from jax.experimental.pallas import mosaic_gpu as plgpu


def interpret_kernels() -> AbstractContextManager[None]:
    """Interpret every kernel that is traced inside this context, with race detection.

    A race raises on JAX 0.12.1; JAX 0.11.2 prints "RACE DETECTED" and goes on.
    """
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
