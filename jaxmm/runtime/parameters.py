"""Loading the base weights onto the device."""

import jax
import numpy as np

from jaxmm.checkpoints.fingerprints import tensor_sample
from jaxmm.models.family import EMBEDDING, HEAD, Model, modules, parameters
from jaxmm.models.parts import Key
from jaxmm.models.weights import BaseWeights
from jaxmm.runtime.sharding import Sharding

ALIGNMENT = 64


def load_weights(
    base: BaseWeights, shard: Model, sharding: Sharding, dtype: np.dtype
) -> tuple[dict[Key, jax.Array], dict[str, bytes]]:
    """Load one fused tensor at a time. Also returns a sample of each stored one, for the fingerprint."""
    weights: dict[Key, jax.Array] = {}
    samples: dict[str, bytes] = {}
    for path, module in sorted(modules(shard).items()):
        for kind, parameter in parameters(module).items():
            if path == HEAD and base.tied and _stores_one_table(base):
                weights[path, kind] = weights[EMBEDDING, kind]
                continue
            parts = {base.stored[name]: base.read(name) for name in base.family.source_tensors(path, kind)}
            samples |= {name: tensor_sample(part) for name, part in parts.items()}
            array = _joined(list(parts.values()), dtype)
            weights[path, kind] = sharding.put(array, parameter.shape, base.modules[path], module)
    return weights, samples


def _joined(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Aligned, which lets a CPU device use the array without copying it."""
    size = sum(part.size for part in parts) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    joined = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(-1, *parts[0].shape[1:])
    return np.concatenate(parts, out=joined, casting="unsafe")


def _stores_one_table(base: BaseWeights) -> bool:
    """A .bin file stores a tied pair under both names."""
    if base.model.decoder.config.extra_embedding_rows:
        return False
    embedding, head = base.tied
    return base.stored[embedding] == base.stored[head] or np.array_equal(
        base.read(embedding), base.read(head)
    )
