"""The thread that steps the engine. A step holds the engine's lock, so the event loop never takes it."""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from jaxmm.engine import Engine
from jaxmm.openai_api.calls import Piece
from jaxmm.outputs.generation import Generation
from jaxmm.request import Result

logger = logging.getLogger(__name__)


class Job:
    """One call's generations. The batcher's thread writes its progress, and the event loop reads it."""

    def __init__(self, generations: list[Generation], *, stream: bool) -> None:
        self.generations = generations
        self.samples = [sample for generation in generations for sample in generation.samples]
        self.first_token_time: float | None = None
        self.outcome: list[Result] | Exception | None = None
        self.loop, self.changed = asyncio.get_running_loop(), asyncio.Event()
        self._pieces: deque[tuple[int, Piece]] = deque()
        self._tokens_sent = dict.fromkeys(range(len(self.samples) if stream else 0), 0)  # of open choices
        self._unfinished = list(generations)

    def collect(self) -> bool:
        """After a step, under the engine's lock. Returns whether there is news for the client."""
        if self.first_token_time is None and self.samples[0].scores:
            self.first_token_time = time.monotonic()
        has_news = False
        for index, sent in list(self._tokens_sent.items()):
            sample = self.samples[index]
            if sample.error:
                self.outcome = sample.error
                return True
            if len(sample.scores) > sent or sample.finish_reason:
                piece = Piece(sample.detokenizer.take_new_text(), sample.scores[sent:], sample.finish_reason)
                self._pieces.append((index, piece))
                self._tokens_sent[index], has_news = len(sample.scores), True
                if sample.finish_reason:
                    del self._tokens_sent[index]
        while self._unfinished and self._unfinished[-1].finished:
            self._unfinished.pop()
        if not self._unfinished:
            error = next((each.error for each in self.generations if each.error), None)
            self.outcome = error or [generation.result() for generation in self.generations]
        return has_news or self.outcome is not None

    async def pieces(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """All the pieces that have come since the last time, each with its choice's index."""
        ended = False
        while not ended:
            await self.changed.wait()
            self.changed.clear()
            ended = self.outcome is not None  # read first: the last pieces come before it
            if self._pieces:
                yield [self._pieces.popleft() for _ in range(len(self._pieces))]

    async def results(self) -> list[Result]:
        while self.outcome is None:
            await self.changed.wait()
            self.changed.clear()
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Batcher:
    """Jobs join and leave the running batch between steps. `stats` is the engine's state after the last."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._core = engine, engine._service.core
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: set[Job] = set()
        self._thread = threading.Thread(target=self._run, name="jaxmm-batcher", daemon=True)
        self.stats = self._read_stats()
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Run the job. If the block is left before the job ends, its pages are freed."""
        self._commands.put(partial(self._add, job))
        try:
            yield
        finally:
            if not isinstance(job.outcome, list):
                self._commands.put(partial(self._abort, job))

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if not self._commands.empty() or not (self._jobs or self._core.has_work):
                    if (command := self._commands.get()) is None:
                        return
                    command()
                    news = []
                else:
                    with self._core.lock:
                        self._core.step()
                        news = [job for job in self._jobs if job.collect()]
                self.stats = self._read_stats()
            except Exception as error:  # The core starts afresh at its next use.
                logger.exception("A step failed, and with it %d request(s).", len(self._jobs))
                news = list(self._jobs)
                for job in news:
                    job.outcome = error
            if news:
                self._jobs.difference_update(job for job in news if job.outcome is not None)
                with suppress(RuntimeError):  # the loop is closed if the server was stopped by force
                    news[0].loop.call_soon_threadsafe(_wake, news)  # once a step, however large the batch

    def _add(self, job: Job) -> None:
        self._jobs.add(job)
        for generation in job.generations:
            self._core.add(generation)

    def _abort(self, job: Job) -> None:
        self._jobs.discard(job)
        self._core.abort(job.generations)

    def _read_stats(self) -> dict[str, Any]:
        with self._core.lock:
            scheduler = self._core.scheduler
            return self._engine.stats() | {
                "running": len(scheduler.running),
                "waiting": len(scheduler.waiting),
            }


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.changed.set()
