"""`jaxmm chat` on tiny models, through a pipe and through a terminal. The engine is the reference."""

import io
import os
import pty
import select
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from jaxmm import Engine, Request, SamplingParams, cli
from jaxmm.cli.chat.models import find_models
from jaxmm.cli.text import without_escapes
from jaxmm.engine.service import Service
from jaxmm.outputs.first_space import without_first_space
from jaxmm.outputs.generation import Sample
from jaxmm.scheduling.sequence import TokenScore
from scripts.random_models import write_adapter, write_llama
from tests.support.engines import edit_json, picture
from tests.support.scripted import HERMES, labelled_turns

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[2]
POOL_BYTES = 2**22
# One bucket, since compiling is the cost.
OPTIONS = {"kv_cache_memory_bytes": POOL_BYTES, "max_num_batched_tokens": 16, "max_num_seqs": 4}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
SHORT = ["--max-tokens=5", "--ignore-eos"]
PARAMS = SamplingParams(max_tokens=5, ignore_eos=True)
PATIENCE_SECONDS = 300  # only so that a broken test ends


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str
    requests: list[Request]

    @property
    def errors(self):
        return [line for line in self.stderr.splitlines() if line.startswith("Error: ")]


@pytest.fixture
def chat(monkeypatch, capsys):
    """Pipes lines into the command, in this process."""
    prepare = Service.prepare

    def chat(model, lines, flags=SHORT):
        requests = []

        def record(service, request, *arguments, **options):
            requests.append(request)
            return prepare(service, request, *arguments, **options)

        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(Service, "prepare", record)
            patch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
            patch.setattr(sys, "argv", ["jaxmm", "chat", str(model), *FLAGS, *map(str, flags)])
            cli.main()
        return Outcome(stop.value.code, *capsys.readouterr(), requests)

    return chat


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("model"), num_hidden_layers=1, max_position_embeddings=2**15)
    (folder / "chat_template.jinja").write_text(HERMES)
    return folder


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for step in (9, 10):
        adapter = write_adapter(folder / f"checkpoint-{step}", model, seed=step)
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(model))
    return folder


@pytest.fixture(scope="module")
def engine(model, run):
    with Engine(model, adapters={each.name: each for each in run.iterdir()}, **OPTIONS) as engine:
        yield engine


def answer(engine, adapter, *texts):
    """To a conversation in which the user and the assistant take turns."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    [result] = engine.generate(Request(messages=messages, adapter=adapter), PARAMS)
    return result.text


def lines_of(*texts):
    return "".join(without_escapes(text).removesuffix("\n") + "\n" for text in texts)


def contents(request):
    return [message["content"] for message in request.messages]


def script(monkeypatch, engine, text):
    """The model writes this text, and then is interrupted."""
    tokens = iter(engine.service.registry.base.builder.tokenizer.encode(text, add_special_tokens=False).ids)
    add_token = Sample.add_token

    def add_scripted(sample, _):
        if (token := next(tokens, None)) is None:
            raise KeyboardInterrupt
        return add_token(sample, TokenScore(token, 0.0, {}))

    monkeypatch.setattr(Sample, "add_token", add_scripted)


def test_a_run_answers_as_its_last_checkpoint_and_each_keeps_its_own_history(chat, engine, run):
    names = ["base", "checkpoint-9", "checkpoint-10"]
    first = answer(engine, "checkpoint-10", "Hi")
    second = {name: answer(engine, name, "Hi", first, "Why?") for name in names}
    third = answer(engine, "checkpoint-9", "Hi", first, "Why?", second["checkpoint-9"], "So?")
    assert len(set(second.values())) == 3

    outcome = chat(run, ["Hi", "/compare", "Why?", "/adapter checkpoint-9", "So?"])
    labelled = [line for name in names for line in (f"[{name}]", second[name])]
    assert outcome[:2] == (0, lines_of(first, *labelled, third))
    assert contents(outcome.requests[-1])[3] == second["checkpoint-9"]


def test_a_mix(chat, engine, run):
    expected = answer(engine, {"checkpoint-9": 0.5, "checkpoint-10": -1}, "Hi")
    assert expected not in [answer(engine, name, "Hi") for name in ("base", "checkpoint-9", "checkpoint-10")]
    assert chat(run, ["/mix checkpoint-9=0.5 checkpoint-10=-1", "Hi"])[:2] == (0, lines_of(expected))


def test_commands_change_what_the_model_sees(chat, model):
    lines = ["a\\", "b", "", "/undo", "/system Be long.", "//etc", "/reset", "/system", "c", "/exit", "d"]
    outcome = chat(model, lines, [*SHORT, "--system", "Be brief."])
    assert outcome.status == 0
    assert list(map(contents, outcome.requests)) == [["Be brief.", "a\nb"], ["Be long.", "/etc"], ["c"]]


def test_a_failure_loses_no_history(chat, engine, run):
    failures = {
        "long " * 200: "max_model_len",
        "/adapter checkpoint-11": "'checkpoint-11'",
        "/compare base 'open": "No closing quotation",
        "/mix checkpoint-9": "weights by name",
        "/mix checkpoint-9=nan": "finite",
        "/mix": "empty",
        "/image cat.jpg": "takes no images",
        "/reset now": "takes nothing",
        "/rest": "no command",
    }
    outcome = chat(run, ["Hi", *failures, "Why?"], [*SHORT, "--max-model-len=128"])
    assert outcome.status == 1
    for error, cause in zip(outcome.errors, failures.values(), strict=True):
        assert cause in error
    assert outcome.requests[-1].adapter == "checkpoint-10"
    assert contents(outcome.requests[-1]) == ["Hi", answer(engine, "checkpoint-10", "Hi"), "Why?"]


def test_an_image_stays_with_its_message(chat, tiny_vlm, tmp_path):
    picture(0).save(file := tmp_path / "my cat.png")
    lines = [f"/image '{file}' absent.png", f"/image {file}", "What?", "Sure?"]
    outcome = chat(tiny_vlm, lines, [*SHORT, '--mm-processor-kwargs={"do_image_splitting": false}'])
    [error] = outcome.errors
    assert "absent.png" in error
    last = outcome.requests[-1]
    assert [image.tobytes() for image in last.images] == [picture(0).tobytes()]
    assert contents(last)[::2] == [[{"type": "image"}, {"type": "text", "text": "What?"}], "Sure?"]


def test_reasoning_is_apart_and_control_characters_are_spelt_out(chat, engine, model, monkeypatch):
    script(monkeypatch, engine, "<think>Hm\x07.</think> \x1b[2Jred\x9b\r\nend")
    outcome = chat(model, ["Hi", "never sent"], ["--num-speculative-tokens=0"])
    assert outcome[:2] == (130, "\\x1b[2Jred\\x9b\nend\n")
    assert "[reasoning]\nHm\\x07.\n[end of reasoning]\n" in outcome.stderr
    assert len(outcome.requests) == 1


@pytest.mark.parametrize(("gap", "shown"), [(" ", "A cat\n"), ("", " A cat\n")])
def test_only_a_space_that_the_template_has_is_dropped(
    chat, engine, model, tmp_path, monkeypatch, gap, shown
):
    template = tmp_path / "template.jinja"
    template.write_text(labelled_turns(gap))
    script(monkeypatch, engine, " A cat")
    assert chat(model, ["Hi"], ["--num-speculative-tokens=0", "--chat-template", template]).stdout == shown


def test_what_model_stands_for(model, run):
    none = {"adapters": {}}
    assert find_models(str(model), None, none) == (str(model), none, {})
    alone = find_models(str(run / "checkpoint-9"), None, none)
    assert (alone.model, alone.engine_options["default_adapter"]) == (str(model), "checkpoint-9")
    early = find_models(str(run), "other/base", none | {"default_adapter": "checkpoint-9"})
    assert (early.model, list(early.engine_options["adapters"])) == ("other/base", ["checkpoint-9"])


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [([" A", " cat"], "A cat"), ([" ", "", "A"], "A"), ([" ", " ", " x"], "   x"), (["A", " b"], "A b")],
)
def test_a_first_space_goes_and_an_indent_stays(pieces, shown):
    assert "".join(without_first_space(pieces)) == shown
    assert "".join(without_first_space(["".join(pieces)])) == shown


IN_A_TERMINAL = """
import fcntl, signal, termios, jaxmm.cli
fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # so that Ctrl-C is a signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A run in the background inherits an ignored one.
jaxmm.cli.main()
"""


class Terminal:
    def __init__(self, *arguments):
        self._screen = b""
        self._master, slave = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", IN_A_TERMINAL, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
        )
        os.close(slave)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def read_until(self, text):
        while text.encode() not in self._screen:
            assert select.select([self._master], [], [], PATIENCE_SECONDS)[0], self._screen
            self._screen += os.read(self._master, 4096)
        before, _, self._screen = self._screen.partition(text.encode())
        return before.decode()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


def test_in_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(engine, run, request):
    [letter] = engine.service.registry.base.builder.tokenizer.encode("z", add_special_tokens=False).ids
    terminal = Terminal("chat", run, *FLAGS, f"--allowed-token-ids={letter}")
    request.addfinalizer(terminal.close)
    terminal.read_until("checkpoint-10> ")

    terminal.type("ada\x01/\x05\t checkpoint-9\r")  # Ctrl-A, Ctrl-E and Tab
    terminal.read_until("checkpoint-9> ")
    for keys in ("Hi\r", "\x1b[A\r"):  # The second is the up arrow.
        terminal.type(keys)
        assert "Hi" in terminal.read_until("zzz")
        terminal.type("\x03")
        terminal.read_until("Stopped.")
        terminal.read_until("checkpoint-9> ")

    for reply in ("is forgotten", "is forgotten", "no message to forget"):
        terminal.type("/undo\r")
        terminal.read_until(reply)
        terminal.read_until("checkpoint-9> ")
    terminal.type("\x04")
    assert terminal.process.wait(PATIENCE_SECONDS) == 0
