"""Choosing between the GPU kernels and their XLA twins, and checking one against the other on the device."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm.errors import JaxmmError
from jaxmm.layers.config import DecoderConfig
from jaxmm.layers.linear import Linear
from jaxmm.layers.routing import MixedRouting
from jaxmm.layers.vit import TowerAttention
from jaxmm.models.family import Model
from jaxmm.models.tower import Tower
from jaxmm.scheduling.sequence import PAGE_SIZE
from pallas_kernels import Backend
from pallas_kernels.lora import Bank, Segments
from pallas_kernels.paged_attention import RaggedBatch, paged_attention, plan_attention, unsupported

logger = logging.getLogger(__name__)

# Relative to a row's norm. bfloat16 rounding gives under 0.01, and a wrong page or slot about 1.
TOLERANCE = 0.03


class Kernels(NamedTuple):
    attention: Backend = "xla"
    lora: Backend = "xla"
    tower: TowerAttention = "xla"


class KernelChoice:
    """The engine's `kernels` option, resolved for one device and model."""

    def __init__(self, option: str, model: Model, device: Any, dtype: np.dtype) -> None:
        self._option = option
        self._checked_lora_shapes: set[tuple[Any, ...]] = set()
        self.kernels = Kernels()
        if option == "xla":
            return
        config, tower = model.decoder.config, model.tower
        if reason := _why_not_hopper(option, config, device, dtype):
            if option != "auto":
                raise JaxmmError(
                    f"kernels={option!r} cannot run here: {reason}. Use kernels='auto' or 'xla'."
                )
            if device.platform == "gpu":
                logger.info("Using the XLA path: %s.", reason)
        else:
            checked = self._agrees("paged attention", partial(_attention_case, config), "hopper")
            self.kernels = Kernels(attention="hopper" if checked else "xla", lora="hopper")
        if tower and _compute_capability(device) >= 8 and dtype == jnp.bfloat16:
            if problem := _compare(partial(_tower_case, tower), "cudnn"):
                logger.warning("cuDNN attention %s; the tower uses plain XLA.", problem)
            else:
                self.kernels = self.kernels._replace(tower="cudnn")

    @property
    def name(self) -> str:
        if "hopper" not in self.kernels:
            return "xla"
        return "interpret" if self._option == "interpret" else "pallas"

    @property
    def min_lora_rank(self) -> int:
        return 16 if self.kernels.lora == "hopper" else 1  # Hopper's matrix instruction contracts over 16

    def context(self) -> contextlib.AbstractContextManager[None]:
        """Programs are traced and run inside this."""
        if self._option != "interpret":
            return contextlib.nullcontext()
        from pallas_kernels.interpreter import interpret_kernels

        return interpret_kernels()

    def check_lora(self, linear: Linear, rank: int) -> None:
        shape = (linear.in_features, linear.parts, rank)
        if self.kernels.lora == "hopper" and shape not in self._checked_lora_shapes:
            if not self._agrees("multi-LoRA", partial(_lora_case, *shape), "hopper"):
                self.kernels = self.kernels._replace(lora="xla")
            self._checked_lora_shapes.add(shape)

    def _agrees(self, name: str, case: Callable[[Any], Any], backend: Backend) -> bool:
        # The interpreter is itself a checking tool, and slow.
        problem = None if self._option == "interpret" else _compare(case, backend)
        if problem and self._option == "pallas":
            raise JaxmmError(f"The {name} kernel {problem}. Use kernels='auto' or 'xla'.")
        if problem:
            logger.warning("The %s kernel %s; using its XLA twin.", name, problem)
        return not problem


def _compute_capability(device: Any) -> int:
    """The major version of a CUDA device, and 0 for any other."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def _why_not_hopper(option: str, config: DecoderConfig, device: Any, dtype: np.dtype) -> str | None:
    if option != "interpret" and _compute_capability(device) != 9:
        return f"the Pallas kernels need a Hopper GPU, and this device is {device.device_kind}"
    if jax.__version_info__ < (0, 11, 2):
        return (
            f"the Pallas kernels need Python 3.12 and JAX 0.11.2 or newer, and this is JAX {jax.__version__}"
        )
    if dtype != jnp.bfloat16:
        return "the Pallas kernels need dtype='bfloat16'"
    return unsupported(
        head_dim=config.head_dim, group_size=config.group_size, page_size=PAGE_SIZE, backend="hopper"
    )


def _compare(case: Callable[[Any], Any], backend: str) -> str | None:
    """What is wrong with a version, judged by its twin's result for the same random operands."""
    expected = np.asarray(case("xla"), np.float32)
    try:
        found = np.asarray(case(backend), np.float32)
    except Exception as error:  # Compilers and drivers fail with errors of many kinds.
        return f"cannot run ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    error_norms, norms = np.linalg.norm(found - expected, axis=-1), np.linalg.norm(expected, axis=-1)
    return None if (error_norms <= TOLERANCE * norms).all() else "differs from its XLA twin"


def _normal(seed: int, *shape: int, scale: float = 1) -> Any:
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)


def _attention_case(config: DecoderConfig, backend: Backend) -> jax.Array:
    """Two decodes, a fresh prefill and a continued one, over shuffled pages."""
    batch = RaggedBatch(
        jnp.array([0, 1, 2, 72, 121], jnp.int32),
        jnp.array([1, 500, 70, 333], jnp.int32),
        jnp.array(np.random.default_rng(0).permutation(128).reshape(4, 32), jnp.int32),
    )

    @jax.jit
    def run(queries: jax.Array, pool: jax.Array, batch: RaggedBatch) -> jax.Array:
        plan = plan_attention(batch, num_tokens=128, group_size=config.group_size, backend=backend)
        return paged_attention(queries, pool, plan, spec=config.attention_spec(0), backend=backend)

    pool = _normal(1, *config.pool_shape(128, PAGE_SIZE))
    return run(_normal(2, 128, config.num_heads, config.head_dim), pool, batch)


def _lora_case(in_features: int, parts: tuple[int, ...], rank: int, backend: Backend) -> jax.Array:
    """Base rows, a one-row segment, and one that crosses a tile's edge."""
    segments = Segments(*jnp.array([[3, 4], [4, 100], [1, 0]], jnp.int32))
    bank = Bank(
        _normal(0, 2, len(parts) * rank, in_features, scale=in_features**-0.5),
        _normal(1, 2, rank, sum(parts), scale=rank**-0.5),
        jnp.ones(2, jnp.int32),
    )

    @jax.jit
    def run(y: jax.Array, x: jax.Array, bank: Bank, segments: Segments) -> jax.Array:
        return MixedRouting.plan(segments, 128, backend).add_updates(y, x, bank, parts)

    return run(_normal(2, 128, sum(parts)), _normal(3, 128, in_features), bank, segments)


def _tower_case(tower: Tower, implementation: TowerAttention) -> jax.Array:
    attend, patches = tower.trial_attention(implementation)
    q, k, v = _normal(0, 3, patches, tower.config.num_heads, tower.config.head_dim)
    return jax.jit(lambda attend, *operands: attend(*operands))(attend, q, k, v)
