"""A call's way from its body, through the running batch, to a response or a stream."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send
from tokenizers import Tokenizer

from jaxmm.engine import Engine
from jaxmm.engine.entry import Entry
from jaxmm.engine.registry import Finder
from jaxmm.errors import InputError
from jaxmm.openai_api import ApiCall, ApiError, parse_body
from jaxmm.openai_api.pooled import EmbeddingCall
from jaxmm.outputs.generation import Generation
from jaxmm.request import BASE
from jaxmm.server.batcher import Batcher, CallJob
from jaxmm.server.gate import report
from jaxmm.server.inputs import WORKERS, InputWorkers, read_json
from jaxmm.server.json_responses import json_response
from jaxmm.server.metrics import Metrics
from jaxmm.server.models import ServedModels

TURN_SECONDS = 0.02  # for which a call of many prompts keeps a worker, before it queues again
# What one call may make the server hold:
MAX_PROMPT_TOKENS = 8_000_000
MAX_ECHOED_SCORES = 5_000_000  # about 150 MB of JSON
MAX_EMBEDDING_VALUES = 10_000_000
MAX_SCORED_VALUES = 100_000_000  # of embeddings that are compared, and not written


class CallEndpoint:
    """An ASGI endpoint, and not a function, so that a job lasts exactly as long as its response."""

    def __init__(
        self,
        engine: Engine,
        batcher: Batcher,
        models: ServedModels,
        metrics: Metrics,
        inputs: InputWorkers,
        logprobs_mode: str | None,
    ) -> None:
        self._service = engine.service
        self._batcher = batcher
        self._models = models
        self._metrics = metrics
        self._inputs = inputs
        self._logprobs_mode = logprobs_mode
        # Processed images are far larger than their files, so the rest of the queue waits unprepared.
        self._room = asyncio.Semaphore(2 * self._service.plan.max_num_seqs + WORKERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, entry, find = await asyncio.to_thread(self._read_call, scope["path"], scope.pop("body"))
        assert call.model is not None  # It is resolved.
        tokenizer = entry.builder.tokenizer
        async with self._room:
            generations: list[Generation] = []
            prepared = self._prepare(call, entry, find, scope["caller"])
            while len(generations) < len(call.tasks):
                generations += await self._inputs.in_worker(_for_a_turn, prepared)
            job = CallJob(generations, stream=call.stream)
            try:
                with self._batcher.running(job):
                    if call.stream:
                        events = _events(call, job, tokenizer, scope)
                        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                        stream = StreamingResponse(events, headers=headers, media_type="text/event-stream")
                        return await stream.stream_response(send)
                    results = await job.results()
            finally:
                self._metrics.count_tokens(call.model, job, scope["arrival"])
        response = await asyncio.to_thread(lambda: json_response(call.response(results, tokenizer)))
        await response(scope, receive, send)

    def _read_call(self, url: str, body: bytearray) -> tuple[ApiCall, Entry, Finder]:
        """The fitted call, the model that runs it, and the lookup that found that model.

        Too slow for the event loop: it may compare the tokenizers of a mix, and render a template.
        """
        served_names = self._models.served_names
        call = parse_body(url, read_json(body), base_names=served_names, logprobs_mode=self._logprobs_mode)
        if call.mix and call.model is None:  # It does not run under the default adapter.
            call.model = served_names[0]
        call.model, adapter = self._models.resolve(call.model)
        find = self._service.registry.lookup()  # from here on, replacing the adapter does not touch this call
        entry = find(call.mix or adapter)
        call.fit(entry)
        return call, entry, find

    def _prepare(self, call: ApiCall, entry: Entry, find: Finder, caller: int) -> Iterator[Generation]:
        prepare = partial(self._service.prepare, is_streaming=call.stream, is_remote=True, call=object())
        guard = self._inputs.guard_for(caller, call.cache_salt)
        size = _CallSize(MAX_EMBEDDING_VALUES if isinstance(call, EmbeddingCall) else MAX_SCORED_VALUES)
        for index, (request, params) in enumerate(call.tasks):
            try:
                request = guard(dataclasses.replace(request, adapter=entry.name or BASE))
                generation = prepare(request, params, find)
            except InputError as error:
                raise InputError(str(error), index=index if len(call.tasks) > 1 else None) from None
            size.add(generation, entry.hidden_size)
            yield generation


@dataclasses.dataclass
class _CallSize:
    max_values: int
    prompt_tokens: int = 0
    echoed_scores: int = 0
    embedding_values: int = 0

    def add(self, generation: Generation, hidden_size: int) -> None:
        sequence = generation.samples[0].sequence
        pooler = generation.samples[0].pooler
        tokens = sequence.prompt_length * len(generation.samples)
        self.prompt_tokens += tokens
        if self.prompt_tokens > MAX_PROMPT_TOKENS:
            raise ApiError(f"The prompts' tokens, times n, are more than {MAX_PROMPT_TOKENS:,}. Send fewer.")
        if (top := sequence.sampling.params.prompt_logprobs) is not None:
            self.echoed_scores += tokens * (top + 1)
        if self.echoed_scores > MAX_ECHOED_SCORES:
            raise ApiError(
                f"echo would give more than {MAX_ECHOED_SCORES:,} log-probabilities: the prompts' "
                "tokens, times n, times logprobs + 1. Lower one of these.",
                param="echo",
            )
        if pooler:
            self.embedding_values += pooler.num_values(tokens, hidden_size)
        if self.embedding_values > self.max_values:
            raise ApiError(f"The embeddings would hold more than {self.max_values:,} numbers. Send fewer.")


def _for_a_turn(prepared: Iterator[Generation]) -> list[Generation]:
    generations = []
    end = time.monotonic() + TURN_SECONDS
    for generation in prepared:
        generations.append(generation)
        if time.monotonic() >= end:
            break
    return generations


async def _events(call: ApiCall, job: CallJob, tokenizer: Tokenizer, scope: Scope) -> AsyncIterator[str]:
    """Server-sent events. All that a step made for this client goes out in one write."""
    prompts = [each.sequence.token_ids[: each.sequence.prompt_length] for each in job.samples]
    writer = call.stream_writer(prompts, tokenizer)
    try:
        yield writer.start()
        async for pieces in job.pieces():
            yield "".join(writer.add(index, piece) for index, piece in pieces)
        ending = await asyncio.to_thread(writer.finish, await job.results())  # It may hold the whole reply.
    except Exception as error:  # The status is sent already.
        scope["stream_status"], body = report(error)
        ending = writer.fail(body)
    yield ending
