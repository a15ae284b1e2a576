"""The base weights on the device, as flat lists that programs take."""

import copy
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmm.adapters.banks import Banks
from jaxmm.checkpoints.fingerprints import tensor_sample
from jaxmm.layers.decoder import Decoder
from jaxmm.models.family import EMBEDDING, HEAD, Model, modules, parameters
from jaxmm.models.weights import BaseWeights
from jaxmm.runtime.sharding import Sharding

Key = tuple[str, str]  # a module's path, and the kind of one of its parameters
BANK = "bank "  # before a role, for the kind of a bank
ALIGNMENT = 64
_signatures = itertools.count()


class Flat(NamedTuple):
    """A module as leaves and a static structure, since flattening one takes milliseconds."""

    module: Any  # abstract
    structure: Any
    keys: list[Key]
    leaves: list[Any]
    signature: int  # equal for modules that one compiled program can run

    def replacing(self, arrays: Mapping[Key, Any]) -> "Flat":
        return self._replace(leaves=list(map(arrays.get, self.keys, self.leaves)))


class Parts(NamedTuple):
    """A model as its programs take it."""

    stages: list[Flat]  # each a decoder with the next few layers
    head: Flat
    tower: Flat | None

    def replacing(self, arrays: Mapping[Key, Any]) -> "Parts":
        tower = self.tower and self.tower.replacing(arrays)
        return Parts([each.replacing(arrays) for each in self.stages], self.head.replacing(arrays), tower)

    @property
    def signatures(self) -> set[int]:
        return {each.signature for each in (*self.stages, self.head, self.tower) if each}


@functools.cache
def _signature(structure: Any, shapes: tuple[Any, ...]) -> int:
    return next(_signatures)


def flatten(module: Any, path: str, banks: Banks, first_layer: int = 0) -> Flat:
    """An abstract module that is at `path` in its model, with its abstract banks attached."""
    module, key_of = jax.tree.map(copy.copy, module), dict[int, Key]()
    for inner, each in modules(module).items():
        inner = re.sub(r"(?<=^layers\.)\d+", lambda index: str(int(index[0]) + first_layer), inner)
        whole_path = f"{path}.{inner}".rstrip(".")
        key_of |= {id(value.get_value()): (whole_path, kind) for kind, value in parameters(each).items()}
        if whole_path in banks and (whole_path, inner) != (HEAD, "head"):
            each.banks = banks[whole_path]
            key_of |= {id(bank): (whole_path, BANK + role) for role, bank in each.banks.items()}
    leaves, structure = jax.tree.flatten(module)
    signature = _signature(structure, tuple(leaf.shape for leaf in leaves))
    return Flat(module, structure, [key_of[id(leaf)] for leaf in leaves], leaves, signature)


def split_model(model: Model, banks: Banks, stage_layers: int) -> Parts:
    config = model.decoder.config
    layers = range(config.num_layers)
    stages = [
        flatten(Decoder(config.stage(layers[first : first + stage_layers])), "decoder", banks, first)
        for first in layers[::stage_layers]
    ]
    tower = flatten(model.tower, "tower", banks) if model.tower else None
    return Parts(stages, flatten(model.decoder.head, HEAD, banks), tower)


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
