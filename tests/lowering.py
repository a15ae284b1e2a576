"""Lowering the engine's step for an abstract model, for devices that need not be there."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm.adapters.banks import BankLayout
from jaxmm.models.family import HEAD, in_tower, linears, modules
from jaxmm.runtime.packing import pack_decoder, pack_head
from jaxmm.runtime.parameters import flatten
from jaxmm.runtime.programs import Call, lower
from jaxmm.runtime.sharding import Sharding, one_share, split_axis
from jaxmm.runtime.step import SamplerState, run_decoder, run_head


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
    return lower(Call(run_decoder, decoder, banks, pools, batch, arrays), kernels, sharding.mesh)


def lower_head(model, *, kernels, rank, devices):
    """The rest of a step on one device: 64 rows through the head, with a bank, and the full sampler."""
    config, sharding = model.decoder.config, Sharding(devices)

    def abstract(*shape, dtype=jnp.bfloat16):
        return sharding.abstract(shape, dtype, None)

    head = flatten(model.decoder.head, HEAD)
    head = head._replace(leaves=[abstract(*leaf.shape) for leaf in head.leaves])
    slot = BankLayout({HEAD: rank}).slot_shapes(modules(model), jnp.bfloat16)[HEAD]
    banks = {"": {role: abstract(8, *shape, dtype=dtype) for role, (shape, dtype) in slot.items()}}
    state = SamplerState(abstract(64, config.vocab_size, dtype=np.int32), abstract(64, dtype=np.int32))
    arrays = (abstract(64, config.hidden_size), abstract(64, -(-config.vocab_size // 32), dtype=np.uint32))
    return lower(Call(run_head, head, banks, state, pack_head([], [], 64), arrays), kernels, None)
