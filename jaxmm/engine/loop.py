"""The serving loop: schedule a step, start it, and hand each sample its token from the step before."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from jaxmm.errors import JaxmmError
from jaxmm.outputs.generation import Generation, Sample
from jaxmm.runtime.runner import Runner, StartedStep
from jaxmm.scheduling.scheduler import Scheduler
from jaxmm.scheduling.sequence import Chunk, Sequence


class Core:
    """Any thread may call `step`, and advances everyone's requests when it does.

    With `overlap`, the host prepares a step while the device runs the one before. A sequence that stops
    then runs one token too many, which is dropped. Tests compare with the loop without it.
    """

    def __init__(self, runner: Runner, make_scheduler: Callable[[], Scheduler]) -> None:
        self.lock = threading.RLock()
        self.scheduler = make_scheduler()
        self.overlap = True
        self.steps = self.cached_tokens = 0
        self._runner: Runner | None = runner
        self._make_scheduler = make_scheduler
        self._samples: dict[Sequence, Sample] = {}
        self._started: StartedStep | None = None
        # The garbage collector may close a stream in the middle of a step, so aborts wait here.
        self._aborted: list[Sample] = []
        self._busy = self._damaged = False

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise JaxmmError("This engine is closed.")
        return self._runner

    @property
    def has_work(self) -> bool:
        return bool(self._samples)

    @contextmanager
    def between_steps(self) -> Iterator[Runner]:
        """Hold the device with no step under way."""
        with self._exclusive() as runner:
            self._collect(None)
            yield runner

    def add(self, generation: Generation, *, repeatable: bool = False) -> None:
        """If `repeatable`, a step waits for the adapter's upload, so that batches do not depend on timing."""
        with self._exclusive():
            for sample in generation.samples:
                sample.sequence.repeatable = repeatable
                self._samples[sample.sequence] = sample
                self.scheduler.add(sample.sequence)

    def abort(self, generations: Iterable[Generation]) -> None:
        with self.lock:
            self._aborted += [sample for generation in generations for sample in generation.samples]
            if self._runner and not self._busy:
                with self._exclusive():
                    pass

    def step(self) -> None:
        with self._exclusive() as runner:
            if not (chunks := self.scheduler.schedule(self._can_load)):
                return self._collect(None)
            started = runner.start(chunks)
            runner.slots.stage(each.adapter for each in self.scheduler.next_waiting() if each.adapter)
            self.steps += 1
            for sequence, _, end, is_last in chunks:
                if is_last:
                    sequence.length += 1
                    if end + 1 >= sequence.max_length:
                        self.scheduler.remove(sequence)
            self._collect(started)
            if self._must_wait_for(chunks):
                self._collect(None)

    def close(self) -> None:
        with self.lock:
            self._drop_all(JaxmmError("The engine was closed while this request was running."))
            self._runner = None

    @contextmanager
    def _exclusive(self) -> Iterator[Runner]:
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

    def _can_load(self, sequence: Sequence) -> bool:
        assert sequence.adapter
        return (
            sequence.repeatable
            or not self.scheduler.running
            or self.runner.slots.is_at_hand(sequence.adapter)
        )

    def _must_wait_for(self, chunks: list[Chunk]) -> bool:
        if not self.overlap or any(chunk.sequence.needs_own_tokens for chunk in chunks):
            return True
        # With nothing else to do, a first token should not wait while the next bucket compiles.
        only_first_tokens = all(chunk.end == chunk.sequence.prompt_length for chunk in chunks)
        return only_first_tokens and not self.scheduler.waiting

    def _collect(self, next_step: StartedStep | None) -> None:
        step, self._started = self._started, next_step
        if step is None:
            return
        outputs = self.runner.collect(step)
        for row, chunk in enumerate(step.chunks):
            if sample := self._samples.get(chunk.sequence):
                sample.advance(chunk, row, outputs)
                if sample.finish_reason:
                    self.cached_tokens += chunk.sequence.cached_tokens or 0
                    self._remove(sample)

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
        self._started = None
        preemptions, self.scheduler = self.scheduler.preemptions, self._make_scheduler()
        self.scheduler.preemptions = preemptions
