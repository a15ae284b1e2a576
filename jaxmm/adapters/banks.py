"""How adapters are laid out in the banks. Only projections that some adapter touches have one."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from jaxmm.adapters.adapter import Adapter
from jaxmm.layers.linear import Linear
from pallas_kernels.lora import Bank

MAX_RANK = 256

# A linear layer's path -> the rank of its bank.
BankRanks = dict[str, int]


def padded_rank(rank: int, minimum: int) -> int:
    """A power of two, so that few new adapters change a bank's shape."""
    return max(minimum, 1 << (rank - 1).bit_length())


def ranks_to_hold(adapters: Iterable[Adapter], ranks: BankRanks, minimum: int) -> BankRanks:
    """`ranks`, grown where these adapters need it."""
    grown = dict(ranks)
    for adapter in adapters:
        for (path, _), update in adapter.updates.items():
            grown[path] = max(grown.get(path, 0), padded_rank(len(update.a), minimum))
    return grown


def slot_shapes(linear: Linear, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of one slot's `a` and `b`."""
    return (len(linear.parts) * rank, linear.in_features), (rank, sum(linear.parts))


def bank_values(linears: Mapping[str, Linear], ranks: BankRanks, max_loras: int) -> int:
    """How many numbers the banks hold, with the one more slot that is in flight while an adapter loads."""
    slot = sum(math.prod(shape) for path, rank in ranks.items() for shape in slot_shapes(linears[path], rank))
    return slot * (max_loras + 1)


def slot_weights(
    adapter: Adapter | None, linears: Mapping[str, Linear], ranks: BankRanks, dtype: np.dtype
) -> dict[str, Bank]:
    """One slot of every bank. What the adapter leaves alone is zero, which erases the slot's last tenant."""
    slot = {}
    for path, rank in ranks.items():
        parts = linears[path].parts
        a, b = (np.zeros(shape, dtype) for shape in slot_shapes(linears[path], rank))
        for part, width in enumerate(parts):
            if adapter and (update := adapter.updates.get((path, part))):
                a[part * rank :][: len(update.a)] = update.a
                b[: len(update.a), sum(parts[:part]) :][:, :width] = update.b.T
        slot[path] = Bank(a, b)  # type: ignore[arg-type]
    return slot
