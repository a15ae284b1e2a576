"""The serving loop: schedule a step, run it, and hand each sample its token."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from jaxmm.errors import JaxmmError
from jaxmm.generation import Generation, Sample
from jaxmm.runtime.runner import Runner
from jaxmm.scheduling.scheduler import Scheduler
from jaxmm.scheduling.sequence import Sequence


class Core:
    """Any thread may call `step`, and advances everyone's requests when it does."""

    def __init__(self, runner: Runner, make_scheduler: Callable[[], Scheduler]) -> None:
        self.lock = threading.RLock()
        self.scheduler = make_scheduler()
        self.steps = self.cached_tokens = 0
        self._runner: Runner | None = runner
        self._make_scheduler = make_scheduler
        self._samples: dict[Sequence, Sample] = {}
        # The garbage collector may close a stream in the middle of a step, so aborts wait here.
        self._aborted: list[Sample] = []
        self._busy = self._damaged = False

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise JaxmmError("This engine is closed.")
        return self._runner

    @contextmanager
    def exclusive(self) -> Iterator[Runner]:
        """Hold the scheduler and the device. If the block is cut short, as by Ctrl-C, both start afresh."""
        with self.lock:
            runner = self.runner
            try:
                self._busy = True
                if self._damaged:
                    self._drop_all(JaxmmError("The engine was interrupted while this request was running."))
                    runner.reset()
                self._damaged = True
                self._remove_aborted()
                yield runner
                self._remove_aborted()
                self._damaged = False
            finally:
                self._busy = False

    def add(self, generation: Generation) -> None:
        with self.exclusive():
            for sample in generation.samples:
                self._samples[sample.sequence] = sample
                self.scheduler.add(sample.sequence)

    def abort(self, generations: Iterable[Generation]) -> None:
        with self.lock:
            self._aborted += [sample for generation in generations for sample in generation.samples]
            if self._runner and not self._busy:
                with self.exclusive():
                    pass

    def step(self) -> None:
        with self.exclusive() as runner:
            if not (chunks := self.scheduler.schedule()):
                return
            for chunk, output in zip(chunks, runner.run(chunks), strict=True):
                sample = self._samples[chunk.sequence]
                sample.advance(chunk, output)
                if sample.finish_reason:
                    self.cached_tokens += chunk.sequence.cached_tokens or 0
                    self._remove(sample)
            self.steps += 1

    def close(self) -> None:
        with self.lock:
            self._drop_all(JaxmmError("The engine was closed while this request was running."))
            self._runner = None

    def _remove(self, sample: Sample) -> None:
        if self._samples.pop(sample.sequence, None):
            self.scheduler.remove(sample.sequence)

    def _remove_aborted(self) -> None:
        while self._aborted:
            self._remove(self._aborted.pop())

    def _drop_all(self, error: JaxmmError) -> None:
        for sample in self._samples.values():
            sample.fail(error)
        self._samples.clear()
        preemptions, self.scheduler = self.scheduler.preemptions, self._make_scheduler()
        self.scheduler.preemptions = preemptions
