import contextlib

import jax
import numpy as np
import pytest

from tests.kernels.harness import NEEDS_KERNELS, interpreted


@pytest.fixture(autouse=True)
def unoptimised_xla():
    """Compiling is most of these tests' time. Mosaic compiles the kernels themselves, and ignores this."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=["xla", *(pytest.param(name, marks=NEEDS_KERNELS) for name in ("hopper", "ampere"))])
def run(request):
    """Runs a case's operands through the entry points, on each back end in turn."""

    def run(case, operands):
        with contextlib.nullcontext() if request.param == "xla" else interpreted(request.param):
            return np.asarray(case.run(*operands, backend=request.param))

    return run
