"""Putting arrays on one device, or each device's share on each of several."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxmm.errors import InputError
from jaxmm.layers.basic import AXIS
from jaxmm.layers.decoder import Decoder
from jaxmm.models.family import Model

Shape = tuple[int, ...]


def one_share(model: Model, shards: int, available: int) -> Model:
    """The abstract model that each device runs. The tower is whole on every one."""
    config = model.decoder.config
    possible = [size for size in range(1, config.num_heads + 1) if config.can_shard(size)]
    if shards not in possible or shards > available:
        reason = (
            f"JAX sees {available} device(s)"
            if shards in possible
            else f"it must divide the {config.num_heads} attention heads and the MLP's width "
            f"{config.intermediate_size}, and divide or be a multiple of the {config.num_kv_heads} KV head(s)"
        )
        raise InputError(
            f"tensor_parallel_size={shards} cannot work: {reason}. This model takes "
            f"{', '.join(map(str, possible))}, up to the number of devices."
        )
    return (
        model if shards == 1 else Model(Decoder(config.shard(shards)), model.tower, tied_head=model.tied_head)
    )


class Sharding:
    """An array is split along the axis in which a device's share of it is shorter."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.size, self.on_cpu = len(devices), devices[0].platform == "cpu"
        self.mesh = Mesh(np.array(devices), (AXIS,)) if self.size > 1 else None
        self._single = make_single_device_sharding(devices[0])

    def along(self, axis: int | None) -> jax.sharding.Sharding:
        """Split along `axis`; with None, whole on every device."""
        if self.mesh is None:
            return self._single
        return NamedSharding(self.mesh, PartitionSpec(*([] if axis is None else [None] * axis + [AXIS])))

    def abstract(self, share: Shape, dtype: Any, axis: int | None) -> jax.ShapeDtypeStruct:
        shape = [size * self.size if index == axis else size for index, size in enumerate(share)]
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.along(axis))

    def zeros(self, share: Shape, dtype: Any, axis: int | None = None) -> jax.Array:
        like = self.abstract(share, dtype, axis)
        return jnp.zeros(like.shape, dtype, device=like.sharding)

    def put(self, array: np.ndarray, share: Shape, layer: Any = None, layer_share: Any = None) -> jax.Array:
        """Send each device its `share`. Of a layer that fuses parts, it gets its slice of each."""
        if (axis := split_axis(array.shape, share)) is None:
            return jax.device_put(array, self.along(None))
        parts, shares = getattr(layer, "parts", ()), getattr(layer_share, "parts", ())
        if parts == shares or len(parts) != len(shares):
            parts, shares = (array.shape[axis],), (share[axis],)
        like = self.abstract(share, array.dtype, axis)

        def own_slice(index: Any) -> np.ndarray:
            device, rows = index[axis].start // share[axis], []
            for end, part, own in zip(np.cumsum(parts), parts, shares, strict=True):
                # With fewer KV heads than devices, neighbours share one. A vocabulary's last row pads it.
                is_shared = len(parts) > 1 or own * self.size >= 2 * part
                first = end - part + own * (device * (part // own) // self.size if is_shared else device)
                rows.append(np.minimum(np.arange(first, first + own), end - 1))
            return array.take(np.concatenate(rows), axis)

        return jax.make_array_from_callback(like.shape, like.sharding, own_slice)


def split_axis(whole: Shape, share: Shape) -> int | None:
    return next(
        (axis for axis, sizes in enumerate(zip(whole, share, strict=True)) if len(set(sizes)) > 1), None
    )
