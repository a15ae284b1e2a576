import contextlib

import numpy as np
import pytest

from tests.kernels.harness import NEEDS_KERNELS, interpreted


@pytest.fixture(params=["xla", pytest.param("hopper", marks=NEEDS_KERNELS)])
def run(request):
    """Runs a case's operands through the entry points, on each backend in turn."""

    def run(case, operands):
        with interpreted() if request.param == "hopper" else contextlib.nullcontext():
            return np.asarray(case.run(*operands, backend=request.param))

    return run
