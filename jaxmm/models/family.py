"""What a model family provides: its modules, and how checkpoints and adapters name them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from jaxmm.inputs.prompt import ImageProcessor
from jaxmm.layers.decoder import Decoder
from jaxmm.layers.linear import Linear, Routing
from jaxmm.layers.vit import TowerAttention, ViTConfig


class Tower(nnx.Module):
    """A vision encoder with its connector."""

    config: ViTConfig
    crop_shape: tuple[int, ...]
    patches_per_crop: int

    def __call__(self, pixels: jax.Array, routing: Routing, attention: TowerAttention) -> jax.Array:
        """pixels [crops, *crop_shape] -> features [crops, features_per_crop, decoder width]."""
        raise NotImplementedError


class Model(nnx.Module):
    def __init__(self, decoder: Decoder, tower: Tower | None = None, *, tied_head: bool) -> None:
        self.decoder = decoder
        self.tower = tower
        self.tied_head = tied_head


def modules(model: Model) -> dict[str, nnx.Module]:
    """Every module by its path, such as "decoder.layers.0.attention.qkv"."""
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}


def linears(model: Model) -> dict[str, Linear]:
    return {path: module for path, module in modules(model).items() if isinstance(module, Linear)}


@dataclass(frozen=True, kw_only=True)
class Family:
    build: Callable[[dict[str, Any]], Model]
    # Our module's path -> the checkpoint's modules that it fuses, in order. "{}" is a layer's number.
    names: Mapping[str, tuple[str, ...]]
    # Other spellings of a prefix -> the one in `names`. The first that matches applies.
    spellings: Mapping[str, str]
    make_image_processor: Callable[[dict, dict, dict], ImageProcessor] | None = None

    def source_modules(self, path: str) -> tuple[str, ...]:
        numbers = re.findall(r"(?<=\.)\d+(?=\.)", path)
        return tuple(name.format(*numbers) for name in self.names[re.sub(r"\.\d+\.", ".{}.", path)])

    def respell(self, name: str) -> str:
        for other, ours in self.spellings.items():
            if name.startswith(other):
                return ours + name.removeprefix(other)
        return name


def layer_names(ours: str, theirs: str, layer: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """The name map of a stack of layers, from that of one layer."""
    return {
        f"{ours}.{{}}.{path}": tuple(f"{theirs}.{{}}.{name}" for name in names)
        for path, names in layer.items()
    }
