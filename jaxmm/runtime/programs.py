"""The model on the device, with its adapter banks and the programs compiled for both."""

import logging
import time
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm.adapters.adapter import Adapter, in_tower
from jaxmm.adapters.banks import BankRanks, bank_values, ranks_to_hold, slot_shapes, slot_weights
from jaxmm.errors import AdapterError
from jaxmm.models.family import Model, linears
from jaxmm.runtime.kernels import KernelChoice
from jaxmm.runtime.memory import MemoryPlan
from jaxmm.runtime.sampling import Scores
from jaxmm.runtime.step import Banks, StepBatch, StepState, run_step, run_tower, score_prompt, write_row
from pallas_kernels.lora import Bank

logger = logging.getLogger(__name__)


class Programs:
    """Each program is compiled at its first use for a bucket, and again if the banks that it reads grow."""

    def __init__(self, model: Model, choice: KernelChoice, plan: MemoryPlan, max_loras: int) -> None:
        self._weights, self._structure = jax.tree.flatten(model)
        self._linears = linears(model)
        self._choice, self._dtype, self._max_loras = choice, plan.dtype, max_loras
        self._bank_bytes = plan.bank_bytes
        self._ranks: BankRanks = {}
        self.compiled: dict[tuple[str, int], Any] = {}  # by program and bucket
        self.adapter_loads = 0
        self.clear_banks()

    def clear_banks(self) -> None:
        self._tenants: dict[int, bytes] = {}
        self._decoder_banks: Banks = {}
        self._tower_banks: Banks = {}
        for path, rank in self._ranks.items():
            shapes = slot_shapes(self._linears[path], rank)
            bank = Bank(*(jnp.zeros((self._max_loras, *shape), self._dtype) for shape in shapes))
            (self._tower_banks if in_tower(path) else self._decoder_banks)[path] = bank

    def ranks_for(self, adapters: Iterable[Adapter]) -> BankRanks:
        """The banks that these adapters need beside the earlier ones. Raises if they cannot be had."""
        ranks = ranks_to_hold(adapters, self._ranks, self._choice.min_lora_rank)
        needed = bank_values(self._linears, ranks, self._max_loras) * self._dtype.itemsize
        if needed > self._bank_bytes:
            raise AdapterError(
                f"This adapter needs banks of {needed / 2**20:.0f} MiB, and the KV pool leaves room for "
                f"{self._bank_bytes / 2**20:.0f}. Start the engine with max_lora_rank={max(ranks.values())}."
            )
        for path, rank in ranks.items():
            if not in_tower(path):
                self._choice.check_lora(self._linears[path], rank)
        return ranks

    def grow_banks(self, ranks: BankRanks) -> None:
        stale_sides = {in_tower(path) for path, rank in ranks.items() if rank != self._ranks.get(path)}
        if not stale_sides:
            return
        if stale := [key for key in self.compiled if (key[0] == "tower") in stale_sides]:
            logger.info("This adapter has new layers or a larger rank, so programs will be compiled again.")
        for key in stale:
            del self.compiled[key]
        self._ranks = ranks
        self.clear_banks()

    def load(self, slot: int, adapter: Adapter | None) -> None:
        """Put an adapter in a slot, unless it is there. None empties the slot."""
        if adapter and self._tenants.get(slot) == adapter.key:
            return
        self._tenants.pop(slot, None)
        rows = slot_weights(adapter, self._linears, self._ranks, self._dtype)
        banks = write_row(self._decoder_banks | self._tower_banks, np.int32(slot), rows)
        self._decoder_banks = {path: banks[path] for path in self._decoder_banks}
        self._tower_banks = {path: banks[path] for path in self._tower_banks}
        if adapter:
            self._tenants[slot] = adapter.key
            self.adapter_loads += 1

    def step(self, state: StepState, batch: StepBatch) -> tuple[StepState, Scores, jax.Array]:
        arguments = (self._decoder_banks, state, batch)
        return self._run(run_step, "step", len(batch.token_ids), arguments, kernels=self._choice.kernels)

    def score(self, hidden: np.ndarray, targets: np.ndarray, slot: int) -> Scores:
        arguments = (self._decoder_banks, hidden, targets, np.int32(slot))
        return self._run(score_prompt, "prompt scorer", len(hidden), arguments)

    def tower(self, pixels: np.ndarray, slot: int) -> jax.Array:
        arguments = (self._tower_banks, pixels.astype(self._dtype), np.int32(slot))
        return self._run(run_tower, "tower", len(pixels), arguments, kernels=self._choice.kernels)

    def _run(self, program: Any, name: str, bucket: int, arguments: tuple[Any, ...], **static: Any) -> Any:
        with self._choice.context():
            if (name, bucket) not in self.compiled:
                unit = "crop" if name == "tower" else "token"
                logger.info("Compiling the %d-%s %s (kept for later runs)...", bucket, unit, name)
                start = time.perf_counter()
                lowered = program.lower(self._weights, *arguments, structure=self._structure, **static)
                self.compiled[name, bucket] = lowered.compile()
                logger.debug("That took %.1f s.", time.perf_counter() - start)
            return self.compiled[name, bucket](self._weights, *arguments)
