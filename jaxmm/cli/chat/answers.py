"""Running one turn's answers in one batch, and showing them one after another as they come."""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TextIO

from jaxmm.cli.text import without_escapes
from jaxmm.engine.loop import Loop
from jaxmm.outputs.first_space import FirstSpace
from jaxmm.outputs.generation import Generation

# The decode step is compiled after the first token, and its log line would split the answer.
TOKENS_BEFORE_SHOWING = 2


def note(text: str) -> None:
    """All but the answers goes to stderr. An error may quote a model's text."""
    print(without_escapes(text), file=sys.stderr, flush=True)


@contextmanager
def logging_from(level: int) -> Iterator[None]:
    logger = logging.getLogger("jaxmm")
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


class ShownAnswer:
    """One adapter's. `text` is as much as has been shown."""

    def __init__(self, adapter: str, generation: Generation, *, is_labelled: bool, drops_space: bool) -> None:
        self.adapter = adapter
        self.generation = generation
        self.text = ""
        self._needs_label = is_labelled
        self._first_space = FirstSpace() if drops_space else None
        self._is_reasoning = False
        self._open_line: TextIO | None = None  # the stream whose last line has not been ended

    @property
    def has_begun(self) -> bool:
        return self.generation.finished or len(self.generation.samples[0].scores) >= TOKENS_BEFORE_SHOWING

    def show_new(self) -> None:
        if self._needs_label:
            self._needs_label = False
            self._write(f"[{self.adapter}]\n", sys.stdout)
        new = self.generation.samples[0].take_new()
        if new.reasoning:
            if not self._is_reasoning:
                self._is_reasoning = True
                self._write("[reasoning]\n", sys.stderr)
            self._write(new.reasoning, sys.stderr)
        text = self._first_space.drop(new.text) if self._first_space else new.text
        if text:
            self._end_reasoning()
            self.text += text
            self._write(text, sys.stdout)

    def end(self) -> None:
        self._end_reasoning()
        self._end_line()
        if self.generation.samples[0].finish_reason == "length":
            note("[cut off by --max-tokens or the end of the context]")

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            self._end_line()
            note("[end of reasoning]")

    def _end_line(self) -> None:
        if self._open_line:
            self._write("\n", self._open_line)

    def _write(self, text: str, stream: TextIO) -> None:
        self._open_line = None if text.endswith("\n") else stream
        print(without_escapes(text), end="", file=stream, flush=True)


def show_answers(loop: Loop, answers: list[ShownAnswer]) -> None:
    """After Ctrl-C, each is shown as far as it came."""
    waiting = deque(answers)
    try:
        with closing(loop.run(answer.generation for answer in answers)) as turns:
            with logging_from(logging.INFO):  # It says what the wait is for.
                for _ in turns:
                    if answers[0].has_begun:
                        break
            for _ in turns:
                _show_in_order(waiting)
    finally:
        for answer in waiting:
            answer.show_new()
            answer.end()


def _show_in_order(waiting: deque[ShownAnswer]) -> None:
    while waiting:
        waiting[0].show_new()
        if not waiting[0].generation.finished:
            return
        waiting.popleft().end()
