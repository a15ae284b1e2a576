"""`Engine`, its options, its loading, and the loop that turns inputs, scheduling, runtime and outputs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxmm.engine.engine import Engine

__all__ = ["Engine"]


def __getattr__(name: str) -> Any:
    # The flags derive from options.py, and `jaxmm --help` should not wait for JAX.
    if name == "Engine":
        return importlib.import_module("jaxmm.engine.engine").Engine
    raise AttributeError(f"module 'jaxmm.engine' has no attribute {name!r}")
