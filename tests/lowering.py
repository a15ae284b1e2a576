"""Lowering the engine's decoder program for an abstract model, for devices that need not be there."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm.adapters.banks import BankLayout
from jaxmm.models.family import HEAD, in_tower, linears, modules
from jaxmm.runtime.packing import pack_decoder
from jaxmm.runtime.programs import Call, lower
from jaxmm.runtime.sharding import Sharding, one_share, split_axis
from jaxmm.runtime.step import run_decoder
from jaxmm.runtime.weights import flatten


def lower_step(model, *, kernels, tokens, pages, rank, devices, dora=False, dtype=jnp.bfloat16):
    """With banks of `rank` (0 for none) on every projection of the layers, split over `devices`."""
    sharding, dtype = Sharding(devices), np.dtype(dtype)
    share = one_share(model, len(devices), len(devices))
    config = share.decoder.config

    def abstract(whole, own, dtype):
        return sharding.abstract(own, dtype, split_axis(whole, own))

    decoder = flatten(share.decoder, "decoder")
    pairs = zip(jax.tree.leaves(model.decoder), decoder.leaves, strict=True)
    decoder = decoder._replace(leaves=[abstract(whole.shape, own.shape, dtype) for whole, own in pairs])
    paths = [path for path in linears(model) if rank and path != HEAD and not in_tower(path)]
    vectors = frozenset((path, role) for path in paths for role in ("scale", "bias") if dora)
    layout = BankLayout(dict.fromkeys(paths, rank), vectors)
    whole = layout.slot_shapes(modules(model), dtype)
    banks = {
        path.removeprefix("decoder."): {
            role: abstract((8, *whole[path][role][0]), (8, *shape), each)
            for role, (shape, each) in bank.items()
        }
        for path, bank in layout.slot_shapes(modules(share), dtype).items()
    }
    pools = [sharding.abstract(config.pool_shape(pages, 16), dtype, 2)] * config.num_layers
    axes = 3 if config.rotary_axes else 1
    batch = pack_decoder([], np.zeros(tokens, bool), max_num_seqs=64, max_pages=2048, axes=axes)
    arrays = (
        sharding.abstract((tokens, config.hidden_size), dtype, None),
        sharding.abstract((64,), np.int32, None),
    )

    def place(arguments):
        *others, words, arrays = arguments
        return (*others, sharding.abstract(words.shape, words.dtype, None), arrays)

    return lower(Call(run_decoder, decoder, banks, pools, batch, arrays), kernels, sharding.mesh, place)
