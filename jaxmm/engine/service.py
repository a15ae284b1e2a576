"""What `Engine`, batch jobs and the server share: preparing requests, and running many as they come."""

import os
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmm.adapters.store import adapter_files, require_unchanged
from jaxmm.checkpoints.fingerprints import fingerprint
from jaxmm.engine.loop import Core
from jaxmm.engine.registry import Entry, Finder, Registry, all_needs
from jaxmm.errors import AdapterError, InputError, JaxmmError
from jaxmm.inputs.prefetch import prefetch
from jaxmm.outputs.generation import Generation
from jaxmm.request import Pooling, Request, Result, SamplingParams
from jaxmm.runtime.kernels import KernelChoice
from jaxmm.runtime.memory import MemoryPlan

RequestLike = Request | str | Sequence[int]
Task = tuple[RequestLike, SamplingParams | Pooling | None]
INPUT_WORKERS = min(8, os.cpu_count() or 1)


@dataclass(kw_only=True)
class Service:
    model_name: str
    folder: Path
    device_kind: str
    vocab_size: int
    eos_token_ids: frozenset[int]
    prompt_options: dict[str, Any]  # the engine's own template and image settings
    plan: MemoryPlan
    choice: KernelChoice
    registry: Registry
    core: Core

    @property
    def max_model_len(self) -> int:
        return self.plan.max_model_len

    def register(self, entries: dict[str, Entry]) -> None:
        with self.core.lock:
            needs = all_needs(self.registry.entries | entries)
            layout = self.core.runner.slots.layout_for(needs)
            with self.core.between_steps() as runner:
                runner.provide(layout, needs)
            self.registry.add(entries)

    def prepare(
        self, request: RequestLike, params: SamplingParams | Pooling | None, find: Finder | None = None
    ) -> Generation:
        """Decode images, tokenize, and read the adapter if need be. Thread-safe."""
        request = request if isinstance(request, Request) else Request(request)
        if not isinstance(params, Pooling):
            params = next(each for each in (request.params, params, SamplingParams()) if each is not None)
            if not isinstance(params, SamplingParams):
                raise InputError(f"params must be a SamplingParams, not {params!r}.")
        entry = (find or self.registry.lookup())(request.adapter)
        return Generation(
            entry.builder.build(request),
            params,
            adapter=self.registry.adapter(entry),
            adapter_name=entry.name,
            tokenizer=entry.builder.tokenizer,
            vocab_size=entry.weights.needs.vocab_size if entry.weights else self.vocab_size,
            eos_token_ids=self.eos_token_ids | entry.stop_token_ids,
            max_model_len=self.max_model_len,
        )

    def as_completed(
        self, tasks: Iterable[Task], find: Finder | None = None
    ) -> Generator[tuple[int, Result | JaxmmError], None, None]:
        """Yield each task's position and outcome as it ends, keeping only about a step's worth waiting."""
        find, core = find or self.registry.lookup(), self.core
        futures = prefetch(
            lambda task: self.prepare(*task, find), tasks, workers=INPUT_WORKERS, ahead=2 * INPUT_WORKERS
        )
        upcoming, exhausted = enumerate(futures), False
        active: dict[int, Generation] = {}
        try:
            while active or not exhausted:
                # Waiting for a worker, rather than polling it, makes the batches the same in every run.
                while not exhausted and self._has_room(list(active.values())):
                    index, future = next(upcoming, (0, None))
                    if future is None:
                        exhausted = True
                        break
                    try:
                        active[index] = future.result()
                    except (InputError, AdapterError) as error:
                        yield index, error
                    else:
                        core.add(active[index], repeatable=True)
                with core.lock:
                    core.step()
                    finished = [index for index, generation in active.items() if generation.finished]
                for index in finished:
                    generation = active.pop(index)
                    yield index, generation.error or generation.result()
        finally:
            futures.close()
            core.abort(active.values())

    def fingerprint(self, adapter: str) -> str:
        """A hash of what decides an adapter's answers beyond the model, or with "base" the model's."""
        entry = self.registry.lookup()(adapter)
        if entry.weights is None:
            options = self.prompt_options | {"dtype": self.plan.dtype.name}
            return fingerprint(
                self.folder, samples=self.core.runner.weight_samples, files=(), options=options
            )
        require_unchanged(entry.weights)
        return fingerprint(
            entry.weights.folder, samples={}, files=adapter_files(entry.weights.folder), options=None
        )

    def _has_room(self, generations: list[Generation]) -> bool:
        sequences = [generation.samples[-1].sequence for generation in generations]
        waiting = [sequence.prompt_length for sequence in sequences if sequence.cached_tokens is None]
        if len(waiting) >= self.plan.max_num_seqs or sum(waiting) >= self.plan.step_tokens:
            return False
        # Each holds on to its adapter's weights.
        return not waiting or len({sequence.adapter for sequence in sequences}) < self.registry.store.capacity
