"""The public face: a model, its adapters, and the calls that run requests."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from jaxmm.adapters.banks import padded_rank
from jaxmm.adapters.peft_reader import PeftReader, base_of, is_adapter
from jaxmm.checkpoints import Checkpoint, locate, open_checkpoint
from jaxmm.core import Core
from jaxmm.errors import AdapterError, CheckpointError, InputError, JaxmmError
from jaxmm.generation import Generation
from jaxmm.inputs.builder import PromptBuilder
from jaxmm.inputs.prefetch import prefetch
from jaxmm.models import family_of, load_weights
from jaxmm.options import Options
from jaxmm.registry import Entry, Registry, Source
from jaxmm.request import Request, Result, SamplingParams
from jaxmm.runtime.device import start_device
from jaxmm.runtime.kernels import KernelChoice
from jaxmm.runtime.memory import free_bytes, plan_memory
from jaxmm.runtime.runner import Runner
from jaxmm.scheduling.scheduler import Scheduler
from jaxmm.scheduling.sequence import PAGE_SIZE

logger = logging.getLogger("jaxmm")

RequestLike = Request | str | Sequence[int]
INPUT_WORKERS = min(8, os.cpu_count() or 1)


class Engine:
    """A model with any number of PEFT adapters. docs/api.md describes the options."""

    def __init__(
        self,
        model: Source,
        *,
        adapters: Mapping[str, Source] | None = None,
        default_adapter: str | None = None,
        dtype: str = "auto",
        revision: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 64,
        max_num_batched_tokens: int | None = None,
        max_loras: int = 8,
        max_lora_rank: int | None = None,
        gpu_memory_utilization: float = 0.9,
        kv_cache_memory_bytes: int | None = None,
        enable_prefix_caching: bool = True,
        chat_template: Source | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        kernels: str = "auto",
    ) -> None:
        options = Options(
            dtype=dtype,
            kernels=kernels,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            max_loras=max_loras,
            max_lora_rank=max_lora_rank,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            enable_prefix_caching=enable_prefix_caching,
        )
        if not isinstance(adapters, Mapping | None):
            raise InputError(
                f"adapters must map names to sources, as in {{'shop': 'runs/shop'}}, not {adapters!r}."
            )
        sources = dict(adapters or {})
        folder = locate(model, revision=revision)
        if is_adapter(folder):
            name = os.fspath(model)
            sources.setdefault(name, folder)
            default_adapter = name if default_adapter is None else default_adapter
            model, folder = _locate_base(name, folder)

        # All that can be refused is read before the weights, which take longest.
        checkpoint = open_checkpoint(folder)
        family = family_of(checkpoint.config)
        network = family.build(checkpoint.config)
        reader = PeftReader(checkpoint, network)
        builder = PromptBuilder(
            checkpoint.folder,
            config=checkpoint.config,
            vocab_size=network.decoder.config.vocab_size,
            make_image_processor=family.make_image_processor,
            chat_template=chat_template,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        self._eos_token_ids = _eos_token_ids(checkpoint, builder.eos_token_id)
        self._registry = Registry(reader, builder, base_name=os.fspath(model), max_rank=max_lora_rank)
        self._registry.entries = {name: self._registry.read(name, source) for name, source in sources.items()}
        if default_adapter is not None:
            self._registry.lookup()(default_adapter)
            self._registry.default = default_adapter
        loaded = [entry.adapter for entry in self._registry.entries.values() if entry.adapter]

        self._device = start_device(gpu_memory_utilization)
        on_cpu = self._device.platform == "cpu"
        self._plan = plan_memory(
            network,
            options,
            free=free_bytes(self._device, gpu_memory_utilization),
            on_cpu=on_cpu,
            lora_rank=padded_rank(
                options.max_lora_rank or max((each.rank for each in loaded), default=1), 16
            ),
        )
        self._choice = KernelChoice(kernels, network, self._device, self._plan.dtype)
        load_weights(network, checkpoint, self._plan.dtype)
        self._step_tokens, self._max_num_seqs = options.step_tokens(on_cpu), options.max_num_seqs
        limits = {
            "max_num_seqs": options.max_num_seqs,
            "max_num_batched_tokens": self._step_tokens,
            "max_loras": options.max_loras,
        }
        runner = Runner(network, self._plan, self._choice, **limits)
        runner.programs.grow_banks(runner.programs.ranks_for(loaded))
        self._core = Core(
            runner,
            partial(
                Scheduler, num_pages=self._plan.num_pages, prefix_caching=enable_prefix_caching, **limits
            ),
        )
        logger.info(
            "%s on %s, %s, %s kernels, KV pool of %s tokens (%.2f GiB)",
            os.fspath(model),
            self._device.device_kind,
            self._plan.dtype,
            self._choice.name,
            f"{self._plan.num_pages * PAGE_SIZE:,}",
            self._plan.num_pages * self._plan.page_bytes / 2**30,
        )

    def generate(
        self,
        requests: RequestLike | Iterable[RequestLike],
        params: SamplingParams | None = None,
        *,
        return_errors: bool = False,
        progress: bool | None = None,
    ) -> list[Result]:
        """Answer the requests together, and return their results in order.

        A bad request raises `InputError` with its index; with `return_errors` it gets `Result.error` instead.
        `progress` shows a bar; by default, for several requests when standard error is a terminal.
        """
        batch = _as_list(requests)
        results: dict[int, Result] = {}
        console = Console(stderr=True)
        shown = console.is_terminal and len(batch) > 1 if progress is None else progress
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        bar = Progress(*columns, console=console, disable=not shown, transient=True, redirect_stdout=False)
        with bar, closing(self._run(batch, params, fail_early=not return_errors)) as outcomes:
            task = bar.add_task("Generating", total=len(batch))
            for index, outcome in outcomes:
                if isinstance(outcome, JaxmmError):
                    error = (
                        InputError(str(outcome), index=index) if isinstance(outcome, InputError) else outcome
                    )
                    if not return_errors:
                        raise error from None
                    outcome = Result(finish_reason="error", error=error)
                results[index] = outcome
                bar.advance(task)
        return [results[index] for index in range(len(batch))]

    def stream(
        self, request: RequestLike, params: SamplingParams | None = None
    ) -> Generator[str, None, None]:
        """Yield one request's text as it comes. Closing the generator stops the request."""
        generation = self._prepare(request, params, self._registry.lookup())
        if len(generation.samples) > 1:
            raise InputError("stream gives one sample; use generate for n above 1.")
        return self._stream(generation)

    def add_adapter(self, name: str, source: Source) -> None:
        """Register an adapter, or replace the one of that name. Calls under way keep the old one."""
        entry = self._registry.read(name, source)
        assert entry.adapter
        with self._core.lock:
            ranks = self._core.runner.programs.ranks_for([entry.adapter])
            with self._core.exclusive() as runner:
                runner.programs.grow_banks(ranks)
            self._registry.entries[name] = entry

    def remove_adapter(self, name: str) -> None:
        """Forget an adapter. If it was the default, requests must now name theirs, or `"base"`."""
        with self._core.lock:
            self._registry.remove(name)

    def warmup(self) -> None:
        """Compile every bucket now, so that no request waits for the compiler."""
        with self._core.exclusive() as runner:
            runner.warmup()

    def stats(self) -> dict[str, Any]:
        """How the engine is set up, and counts since it started."""
        with self._core.lock:
            runner, scheduler = self._core.runner, self._core.scheduler
            return {
                "device": self._device.device_kind,
                "dtype": self._plan.dtype.name,
                "kernels": self._choice.name,
                "max_model_len": self._plan.max_model_len,
                "adapters": list(self._registry.entries),
                "page_size": PAGE_SIZE,
                "total_pages": scheduler.pages.size,
                "free_pages": scheduler.pages.num_free,
                "steps": self._core.steps,
                "preemptions": scheduler.preemptions,
                "cached_tokens": self._core.cached_tokens,
                "images_encoded": runner.images.encoded,
                "image_cache_hits": runner.images.hits,
                "adapter_loads": runner.programs.adapter_loads,
            }

    def close(self) -> None:
        """Free the device's memory. Later calls raise `JaxmmError`."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self, request: RequestLike, params: SamplingParams | None, find: Callable[[str | None], Entry]
    ) -> Generation:
        request = request if isinstance(request, Request) else Request(request)
        params = next(each for each in (request.params, params, SamplingParams()) if each is not None)
        if not isinstance(params, SamplingParams):
            raise InputError(f"params must be a SamplingParams, not {params!r}.")
        entry = find(request.adapter)
        return Generation(
            entry.builder.build(request),
            params,
            adapter=entry.adapter,
            adapter_name=entry.name,
            tokenizer=entry.builder.tokenizer,
            eos_token_ids=self._eos_token_ids,
            max_model_len=self._plan.max_model_len,
        )

    def _stream(self, generation: Generation) -> Generator[str, None, None]:
        try:
            self._core.add(generation)
            while True:
                with self._core.lock:
                    if not generation.finished:
                        self._core.step()
                    text, finished = generation.samples[0].detokenizer.take_new_text(), generation.finished
                if generation.error:
                    raise generation.error
                if text:
                    yield text
                if finished:
                    return
        finally:
            self._core.abort([generation])

    def _run(
        self, requests: list[RequestLike], params: SamplingParams | None, *, fail_early: bool
    ) -> Generator[tuple[int, Result | JaxmmError], None, None]:
        """Yield each request's index and outcome as it ends, keeping only about a step's worth waiting."""
        find = self._registry.lookup()
        if fail_early:  # A misspelt name late in a long call should not cost the work before it.
            for index, request in enumerate(requests):
                try:
                    find(request.adapter if isinstance(request, Request) else None)
                except InputError as error:
                    yield index, error
        prepare = partial(self._prepare, params=params, find=find)
        futures = prefetch(prepare, requests, workers=INPUT_WORKERS, ahead=2 * INPUT_WORKERS)
        upcoming, unread = enumerate(futures), len(requests)
        active: dict[int, Generation] = {}
        try:
            while unread or active:
                # Waiting for a worker, rather than polling it, makes the batches the same in every run.
                while unread and not self._fills_a_step(active.values()):
                    (index, future), unread = next(upcoming), unread - 1
                    try:
                        active[index] = future.result()
                    except InputError as error:
                        yield index, error
                    else:
                        self._core.add(active[index])
                with self._core.lock:
                    self._core.step()
                    finished = [index for index, generation in active.items() if generation.finished]
                for index in finished:
                    generation = active.pop(index)
                    yield index, generation.error or generation.result()
        finally:
            futures.close()
            self._core.abort(active.values())

    def _fills_a_step(self, generations: Iterable[Generation]) -> bool:
        sequences = (generation.samples[-1].sequence for generation in generations)
        waiting = [sequence.prompt_length for sequence in sequences if sequence.cached_tokens is None]
        return len(waiting) >= self._max_num_seqs or sum(waiting) >= self._step_tokens


def _as_list(requests: Any) -> list[RequestLike]:
    """A lone request, text or list of token ids is a batch of one."""
    if isinstance(requests, str | bytes | Mapping) or not isinstance(requests, Iterable):
        return [requests]
    batch = list(requests)
    return [batch] if batch and all(isinstance(item, int | np.integer) for item in batch) else batch


def _locate_base(adapter: str, folder: Path) -> tuple[str, Path]:
    way_out = f"Name the base: Engine(BASE, adapters={{'mine': {adapter!r}}}, default_adapter='mine')."
    base, revision = base_of(folder)
    if base is None:
        raise AdapterError(f"{adapter} is an adapter that does not say its base model. {way_out}")
    try:
        return base, locate(base, revision=revision)
    except CheckpointError as error:
        raise AdapterError(
            f"{adapter} is an adapter, and its base model cannot be had: {error} {way_out}"
        ) from None


def _eos_token_ids(checkpoint: Checkpoint, tokenizer_eos: int | None) -> frozenset[int]:
    config = checkpoint.config
    for settings in (checkpoint.generation_config, config, config.get("text_config") or {}):
        if (ids := settings.get("eos_token_id")) is not None:
            ids = ids if isinstance(ids, list) else [ids]
            if not all(type(token) is int for token in ids):
                raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {ids!r}.")
            return frozenset(token for token in ids if token >= 0)
    return frozenset(() if tokenizer_eos is None else (tokenizer_eos,))
