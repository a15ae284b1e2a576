"""A chat's loop: each line is a command or a message."""

import logging
import os
import shlex
from collections.abc import Callable
from typing import NamedTuple

from jaxmm.cli.chat.answers import ShownAnswer, logging_from, note, show_answers
from jaxmm.cli.chat.history import ChatHistory
from jaxmm.cli.chat.keyboard import Keyboard
from jaxmm.cli.text import without_escapes
from jaxmm.engine import Engine
from jaxmm.engine.entry import Entry
from jaxmm.engine.heads import require_generating
from jaxmm.errors import InputError, JaxmmError
from jaxmm.inputs.media.images import load_image
from jaxmm.outputs.first_space import first_space_is_the_templates
from jaxmm.request import BASE, SamplingParams, mix_name, mix_weights

KEYS = "Ctrl-C stops an answer. End a line with \\ to go on in the next. // sends a leading /."


class Command(NamedTuple):
    run: Callable[[str], None]  # It takes the rest of the line.
    arguments: str
    meaning: str


class Session:
    """`checkpoints` are the sources, by name, of adapters that the engine gets at their first use."""

    def __init__(
        self, engine: Engine, checkpoints: dict[str, str], history: ChatHistory, params: SamplingParams
    ) -> None:
        self._engine = engine
        self._registry = engine.service.registry
        self._checkpoints = checkpoints
        self._history = history
        self._params = params
        self._commands = {
            "/adapter": Command(
                self._adapter, "[NAME]", "Talk to this adapter, or to base. Alone, list them."
            ),
            "/mix": Command(self._mix, "NAME=WEIGHT...", "Talk to a weighted sum of adapters."),
            "/compare": Command(self._compare, "[NAME...]", "Ask these in one batch. Alone, ask all."),
            "/image": Command(
                self._image, "[FILE...]", "Attach images to the next message. Alone, drop them."
            ),
            "/system": Command(self._system, "[TEXT]", "Set the system prompt. Alone, remove it."),
            "/undo": Command(self._undo, "", "Forget the last message and its answers."),
            "/reset": Command(self._reset, "", "Forget all messages."),
            "/help": Command(self._help, "", "Show this."),
            "/exit": Command(self._exit, "", "Leave, as Ctrl-D does."),
        }
        self.keyboard = Keyboard(lambda: [*self._commands, *self._names()])
        self.has_failed = False

        first = self._registry.default
        if first == BASE and self._registry.options.default_adapter is None:
            first = next(iter(self._registry.entries), BASE)
        if not self._entry(first).builder.template_source:
            raise InputError(
                "This model has no chat template. Give one with --chat-template, or use jaxmm generate."
            )
        self._asked = [first]

    def run(self) -> None:
        note(f"Talking to {self._asked[0]}. /help lists the commands, and Ctrl-D leaves.")
        # A program that compiles in the background would write its log into the line that is being typed.
        with logging_from(logging.WARNING):
            while True:
                try:
                    self._take(self.keyboard.read(without_escapes(", ".join(self._asked)) + "> "))
                except EOFError:
                    if self.keyboard.is_terminal:
                        note("")
                    return
                except KeyboardInterrupt:
                    if not self.keyboard.is_terminal:  # The rest of a pipe is not wanted either.
                        raise
                    note("\nStopped. Ctrl-D leaves.")
                except JaxmmError as error:
                    self._report(str(error))

    def _take(self, line: str) -> None:
        if line.startswith("/") and not line.startswith("//"):
            self._run_command(*line.strip().split(maxsplit=1))
        elif line.strip():
            self._ask(line.removeprefix("/"))

    def _run_command(self, name: str, rest: str = "") -> None:
        command = self._commands.get(name)
        if command is None:
            raise InputError(f"{name} is no command. /help lists them, and // sends a leading /.")
        if rest and not command.arguments:
            raise InputError(f"{name} takes nothing after it.")
        command.run(rest)

    def _ask(self, text: str) -> None:
        answers = [self._prepare_answer(text, adapter) for adapter in self._asked]
        try:
            show_answers(self._engine.service.loop, answers)
        except KeyboardInterrupt:
            self._remember(text, [answer for answer in answers if answer.text])
            raise
        except RuntimeError as error:  # such as the device's lack of memory. The loop starts afresh.
            raise JaxmmError(f"The answer failed: {error}") from error
        self._remember(text, [answer for answer in answers if not answer.generation.error])
        for answer in answers:
            if failure := answer.generation.error:
                self._report(f"{answer.adapter}: {failure}")

    def _prepare_answer(self, text: str, adapter: str) -> ShownAnswer:
        request = self._history.request(text, adapter)
        generation = self._engine.service.prepare(request, self._params, is_streaming=True)
        builder = self._registry.lookup()(adapter).builder
        drops_space = first_space_is_the_templates(request, self._params, builder)
        return ShownAnswer(adapter, generation, is_labelled=len(self._asked) > 1, drops_space=drops_space)

    def _remember(self, text: str, answers: list[ShownAnswer]) -> None:
        if answers:
            self._history.add(text, {answer.adapter: answer.text for answer in answers})

    def _report(self, error: str) -> None:
        self.has_failed = True
        note(f"Error: {error}")

    def _names(self) -> list[str]:
        return list(dict.fromkeys([BASE, *self._checkpoints, *self._registry.entries]))

    def _entry(self, adapter: str) -> Entry:
        """Of a name or a mix, whose checkpoints are loaded if need be."""
        known = self._names()
        names = [adapter] if adapter in known else list(mix_weights(adapter) or [adapter])
        for name in names:
            if name not in known:
                raise InputError(f"No adapter is named {name!r}. /adapter lists them.")
            if name != BASE and name not in self._registry.entries:
                note(f"Loading {name}...")
                self._engine.add_adapter(name, self._checkpoints[name])
        entry = self._registry.lookup()(adapter)
        require_generating(entry)
        return entry

    def _choose(self, adapters: list[str]) -> None:
        self._asked = list(dict.fromkeys(self._entry(adapter).name or BASE for adapter in adapters))
        note(f"Talking to {', '.join(self._asked)}.")

    def _adapter(self, name: str) -> None:
        if name:
            return self._choose([name])
        for each in self._names():
            note(f"{'*' if each in self._asked else ' '} {each}")

    def _mix(self, rest: str) -> None:
        weights = {}
        for word in _words(rest):
            name, _, weight = word.rpartition("=")
            if name in weights:
                raise InputError(f"The mix names {name!r} twice.")
            try:
                weights[name] = float(weight)
            except ValueError:
                raise InputError(f"/mix takes weights by name, as in tone=0.5 sql=1, not {word!r}.") from None
        self._choose([mix_name(weights)])

    def _compare(self, rest: str) -> None:
        self._choose(_words(rest) or self._names())

    def _image(self, rest: str) -> None:
        attached = self._history.attached
        if not rest:
            attached.clear()
        elif self._registry.base.builder.takes_images:
            is_one_file = os.path.isfile(os.path.expanduser(rest))  # which then needs no quotes
            sources = [rest] if is_one_file else _words(rest)
            attached += [load_image(os.path.expanduser(source)) for source in sources]
        else:
            raise InputError("This model takes no images.")
        note(f"The next message has {len(attached)} image(s).")

    def _system(self, text: str) -> None:
        self._history.system = text or None
        note("The system prompt is set." if text else "The system prompt is removed.")

    def _undo(self, _: str) -> None:
        if not self._history.turns:
            raise InputError("There is no message to forget.")
        self._history.turns.pop()
        note("The last message is forgotten.")

    def _reset(self, _: str) -> None:
        self._history.turns.clear()
        self._history.attached.clear()
        note("All messages are forgotten.")

    def _help(self, _: str) -> None:
        for name, command in self._commands.items():
            usage = f"{name} {command.arguments}"
            note(f"{usage:22}{command.meaning}")
        note(KEYS)

    def _exit(self, _: str) -> None:
        raise EOFError


def _words(text: str) -> list[str]:
    """As a shell splits them, which is how a terminal quotes a file that is dropped on it."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"Cannot read {text!r}: {error}.") from None
