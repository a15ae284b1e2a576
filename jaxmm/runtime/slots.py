"""Adapters on the device: the banks, and the whole tensors that stand in for the base's."""

import dataclasses
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmm.adapters.adapter import Adapter, Needs
from jaxmm.adapters.banks import BankLayout, Banks
from jaxmm.errors import AdapterError
from jaxmm.layers.decoder import Head
from jaxmm.models.family import HEAD, Model, in_tower, modules
from jaxmm.runtime.kernels import KernelChoice
from jaxmm.runtime.memory import STAGED_ADAPTERS, MemoryPlan, adapter_bytes
from jaxmm.runtime.parameters import Flat, Key, flatten
from jaxmm.runtime.sharding import Sharding, split_axis

ROOTS = {"head": HEAD, "tower": "tower", "decoder": "decoder"}  # the module that each program runs


def program_of(path: str) -> str:
    return "head" if path == HEAD else "tower" if in_tower(path) else "decoder"


@partial(jax.jit, donate_argnums=0)
def write_row(arrays: Any, index: jax.Array, rows: Any) -> Any:
    """Overwrite one row of each array of a tree, in place."""
    return jax.tree.map(
        lambda array, row: jax.lax.dynamic_update_index_in_dim(array, row, index, 0), arrays, rows
    )


class Tenant(NamedTuple):
    key: bytes
    tower: dict[Key, jax.Array]
    head: Flat | None
    vocab_size: int


class AdapterSlots:
    def __init__(
        self,
        model: Model,
        share: Model,
        sharding: Sharding,
        plan: MemoryPlan,
        choice: KernelChoice,
    ) -> None:
        self._modules, self._shares, self._config = modules(model), modules(share), share.decoder.config
        self._sharding, self._plan, self._choice, self._size = sharding, plan, choice, plan.max_loras
        self._mover = ThreadPoolExecutor(max_workers=1, thread_name_prefix="jaxmm-adapters")
        self.layout = BankLayout({})
        self.loads = 0
        self.clear()

    def clear(self) -> None:
        self.tenants: dict[int, Tenant] = {}
        self._staged: dict[bytes, Future[tuple[Banks, Tenant]]] = {}
        self._set_banks({})  # There may be no room for the old and the new together.
        whole = self.layout.slot_shapes(self._modules, self._plan.dtype)
        banks: Banks = {}
        for path, bank in self.layout.slot_shapes(self._shares, self._plan.dtype).items():
            for role, (shape, dtype) in bank.items():
                axis = split_axis((1, *whole[path][role][0]), (1, *shape))
                banks.setdefault(path, {})[role] = self._sharding.zeros((self._size, *shape), dtype, axis)
        self._set_banks(banks)

    def layout_for(self, needs: list[Needs]) -> BankLayout:
        """The banks that these adapters need beside the earlier ones. Raises if they cannot be had."""
        layout = self.layout.holding(needs, self._choice.min_lora_rank)
        needed = adapter_bytes(self._shares, layout, needs, self._size, self._plan.dtype, self._sharding.size)
        if needed > self._plan.adapter_bytes:
            rank = f" or max_lora_rank={max(layout.ranks.values())}" if layout.ranks else ""
            raise AdapterError(
                f"With this one, adapters need {needed / 2**20:.0f} MiB, and the KV pool leaves room for "
                f"{self._plan.adapter_bytes / 2**20:.0f}. Start the engine with this adapter{rank}."
            )
        for path, rank_needed in layout.ranks.items():
            if not in_tower(path) and rank_needed != self.layout.ranks.get(path):
                self._choice.check_lora(self._shares[path], rank_needed)
        return layout

    def grow(self, layout: BankLayout) -> set[str]:
        """Returns the programs whose banks have changed."""
        changes = (layout.ranks.items() ^ self.layout.ranks.items()) | (layout.vectors ^ self.layout.vectors)
        if changes:
            self.layout = layout
            self.clear()
        return {program_of(path) for path, _ in changes}

    def stage(self, upcoming: Iterable[Adapter]) -> None:
        """Start moving the next few adapters that are not in a slot, in the background."""
        resident = {tenant.key for tenant in self.tenants.values()}
        staged = {}
        for adapter in upcoming:
            if adapter.key not in resident and adapter.key not in staged:
                moving = self._staged.pop(adapter.key, None)
                staged[adapter.key] = moving or self._mover.submit(self._move, adapter, self.layout)
                if len(staged) == STAGED_ADAPTERS:
                    break
        for unwanted in self._staged.values():
            unwanted.cancel()
        self._staged = staged

    def is_at_hand(self, adapter: Adapter) -> bool:
        """Whether `load` would return at once."""
        staged = self._staged.get(adapter.key)
        return staged.done() if staged else any(each.key == adapter.key for each in self.tenants.values())

    def load(self, slot: int, adapter: Adapter) -> None:
        """Put an adapter in a slot, unless it is there."""
        if slot in self.tenants and self.tenants[slot].key == adapter.key:
            return
        self.tenants.pop(slot, None)
        staged = self._staged.pop(adapter.key, None)
        rows, tenant = staged.result() if staged else self._move(adapter, self.layout)
        self._set_banks(write_row(self._banks, np.int32(slot), rows))
        self.tenants[slot] = tenant
        self.loads += bool(adapter.key)

    def abstract_head(self, vocab_size: int) -> Flat:
        """A head that replaces the base's. It has a bias, for LoRA's, and no banks."""
        head = flatten(Head(dataclasses.replace(self._config, vocab_size=vocab_size), bias=True), HEAD)
        return head._replace(
            leaves=[self._sharding.abstract(each.shape, self._plan.dtype, 0) for each in head.leaves]
        )

    def _set_banks(self, banks: Banks) -> None:
        self._banks = banks
        self.banks: dict[str, Banks] = {program: {} for program in ROOTS}
        for path, bank in banks.items():
            program = program_of(path)
            self.banks[program][path.removeprefix(ROOTS[program]).lstrip(".")] = bank

    def _move(self, adapter: Adapter, layout: BankLayout) -> tuple[Banks, Tenant]:
        dtype, put = self._plan.dtype, self._sharding.put
        shares = layout.slot_shapes(self._shares, dtype)
        rows = {
            path: {
                role: put(array, shares[path][role][0], self._modules[path], self._shares[path])
                for role, array in bank.items()
            }
            for path, bank in layout.slot(adapter, self._modules, dtype).items()
        }
        tower = {
            key: put(each.astype(dtype), each.shape)
            for key, each in adapter.whole.items()
            if in_tower(key[0])
        }
        if (weight := adapter.whole.get((HEAD, "weight"))) is None:
            return rows, Tenant(adapter.key, tower, None, self._config.vocab_size)
        head = self.abstract_head(len(weight))
        arrays = {(HEAD, "bias"): np.zeros(len(weight))} | adapter.whole
        share = -(-len(weight) // self._sharding.size)
        leaves = [put(arrays[key].astype(dtype), (share, *arrays[key].shape[1:])) for key in head.keys]
        return rows, Tenant(adapter.key, tower, head._replace(leaves=leaves), len(weight))
