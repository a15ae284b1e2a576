"""Put `jaxmm serve` under load, on loopback.

    python -m scripts.benchmarks.server check [--clients 64] [--requests 2000]
    python -m scripts.benchmarks.server throughput [--rounds 5]

`check` sends a tiny random model a mix of requests, a tenth malformed and a tenth dropped midway. It fails on
a 5xx, on an answer that differs from the same request's alone in Python, and on a page that is not freed.
`throughput` times workload A of cpu.py through the server and through the Python API, in turns.
"""

import argparse
import base64
import http.client
import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmm import Engine, Request, Result, SamplingParams
from jaxmm.checkpoints import locate
from scripts.random_models import write_adapter, write_idefics3

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
TOLERANCE = 2e-3  # of log-probabilities, as in docs/architecture.md
TIMEOUT_SECONDS = 600


class Server:
    """A `jaxmm serve` process on a free port of loopback, and a plain client of it."""

    def __init__(
        self, *arguments: Any, key: str | None = None, cwd: Path | None = None, python: Any = sys.executable
    ) -> None:
        self.headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key}"} if key else {}
        )
        command = [python, "-m", "jaxmm", "serve", *map(str, arguments), "--port", "0"]
        command += ["--api-key", key] if key else []
        self.process = subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True)
        self.log: list[str] = []
        assert self.process.stderr
        for line in self.process.stderr:
            self.log.append(line)
            if match := re.search(r"^Serving .* on (http://127\.0\.0\.1:(\d+))$", line):
                self.url, self.port = match[1], int(match[2])
                break
        else:
            raise RuntimeError(f"The server ended with status {self.process.wait()}:\n{''.join(self.log)}")
        self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True)
        self._reader.start()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()

    @contextmanager
    def send(self, url: str, body: Any = None, **headers: str) -> Iterator[http.client.HTTPConnection]:
        """GET without a body. Leaving the block drops the connection."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        with closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        ) as connection:
            headers = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request("GET" if body is None else "POST", url, data, headers)
            yield connection

    def call(self, url: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        """The status and the JSON. For a stream, the list of its events."""
        with self.send(url, body, **headers) as connection:
            response = connection.getresponse()
            data = response.read()
        # /v1/responses names its events, and sends no [DONE].
        is_stream = data.endswith(b"data: [DONE]\n\n") or data.startswith(b"event: ")
        if not is_stream:
            return response.status, json.loads(data)
        events = re.findall(rb"^data: (?!\[DONE\]$)(.*)$", data, re.MULTILINE)
        return response.status, [json.loads(event) for event in events]

    def metrics(self) -> dict[str, float]:
        with self.send("/metrics") as connection:
            lines = connection.getresponse().read().decode().splitlines()
        pairs = (line.removeprefix("jaxmm_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def wait_until(self, condition: Callable[[dict[str, float]], bool], what: str) -> dict[str, float]:
        deadline = time.monotonic() + TIMEOUT_SECONDS / 5
        while not condition(metrics := self.metrics()):
            require(time.monotonic() < deadline, f"gave up waiting until {what}: {metrics}")
            time.sleep(0.05)
        return metrics

    def wait_until_idle(self) -> dict[str, float]:
        busy = ("requests_in_flight", "sequences_running", "sequences_waiting")
        return self.wait_until(
            lambda now: now["kv_pages_free"] == now["kv_pages"] and not any(now[name] for name in busy),
            "all pages are free",
        )


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {message}")


def as_flags(adapters: dict[str, Path], options: dict[str, Any]) -> list[str]:
    flags = [f"--adapter={name}={folder}" for name, folder in adapters.items()]
    return flags + [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Case(NamedTuple):
    url: str
    body: dict[str, Any]
    request: Request  # the same in Python; an embedding has no params


def make_case(number: int, adapters: list[str]) -> Case:
    """Prompts share their starts and images recur, so that the caches are used."""
    rng = np.random.default_rng(number)
    model = str(rng.choice(["base", *adapters]))
    kind = rng.choice(["ids", "text", "image", "embedding"])
    start = np.random.default_rng(rng.integers(4)).integers(50, 384, rng.integers(40))
    ids = [*start.tolist(), *rng.integers(50, 384, rng.integers(1, 20)).tolist()]
    if kind == "embedding":
        return Case(EMBEDDINGS, {"model": model, "input": ids}, Request(ids, adapter=model))
    options: dict[str, Any] = {"max_tokens": int(rng.integers(1, 24)), "temperature": 0}
    options |= [{}, {}, {"repetition_penalty": 1.3}, {"temperature": 0.8, "seed": number}][rng.integers(4)]
    params = SamplingParams(**options, logprobs=2)
    body = {"model": model, "stream": bool(rng.integers(2)), **options}
    if kind == "ids":
        return Case(
            COMPLETIONS, body | {"prompt": ids, "logprobs": 0}, Request(ids, adapter=model, params=params)
        )
    text = f"What is number {number}?"
    images = []
    if kind == "image":
        pixels = np.random.default_rng(rng.integers(50)).integers(0, 256, (40, 48, 3), dtype=np.uint8)
        images.append(Image.fromarray(pixels))
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    body |= {
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
        "logprobs": True,
    }
    return Case(CHAT, body, Request(text, images=images, adapter=model, params=params))


def malformed(case: Case, number: int) -> Any:
    broken_image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    changes: list[dict[str, Any]] = [
        {"model": "missing"},
        {"max_tokens": -1},
        {"temprature": 0},
        {"n": 10**9},
    ]
    prompts: list[Any] = [[10**9], [5] * 10_000, {}, [{"role": "user", "content": [broken_image]}]]
    for value in prompts:
        changes.append({name: value for name in ("prompt", "input", "messages") if name in case.body})
    bodies = [case.body | change for change in changes]
    choices = [*bodies, json.dumps(case.body).encode()[:-1], b"\xff\xfe\x00", b"[" * 5000, b"", [case.body]]
    return choices[number % len(choices)]


def drop(server: Server, case: Case, number: int) -> None:
    """Leave during the upload, while waiting for a whole answer, or after a stream's first event."""
    long = {"max_tokens": 200, "ignore_eos": True, "stream": number % 3 == 2}
    url, body = (COMPLETIONS, {"prompt": "Hello"}) if case.url == EMBEDDINGS else case[:2]
    with server.send(
        url, body | long, **({"Content_Length": "9999"} if number % 3 == 0 else {})
    ) as connection:
        if not long["stream"]:
            return time.sleep(0.05 * (number % 20))
        with connection.getresponse() as response:
            require(
                response.readline().startswith(b"data: "), f"a stream began with status {response.status}"
            )


def compare(case: Case, answer: Any, solo: Result) -> str:
    if solo.embedding is not None:
        return (
            "matched"
            if np.allclose(answer["data"][0]["embedding"], solo.embedding, atol=1e-4)
            else "DIFFERED"
        )
    text = ""
    logprobs = []
    for event in answer if case.body["stream"] else [answer]:
        (choice,) = event["choices"]
        if case.url == CHAT:
            text += (choice.get("message") or choice["delta"])["content"]
            logprobs += [entry["logprob"] for entry in (choice["logprobs"] or {}).get("content", [])]
        else:
            text += choice["text"]
            logprobs += choice["logprobs"]["token_logprobs"]
    assert solo.logprobs and solo.top_logprobs
    close = [abs(ours - theirs) < TOLERANCE for ours, theirs in zip(logprobs, solo.logprobs, strict=False)]
    if (text, len(logprobs), choice["finish_reason"]) == (solo.text, len(solo.logprobs), solo.finish_reason):
        return "matched" if all(close) else "DIFFERED"
    # Only greedy runs may part, and only where the two best tokens are level.
    ties = [step for step, top in enumerate(solo.top_logprobs) if np.ptp([*top.values()]) < TOLERANCE]
    parted_at_a_tie = case.body["temperature"] == 0 and sum(takewhile(bool, close)) - 1 in ties
    return "matched up to a near-tie" if parted_at_a_tie else "DIFFERED"


def check(server: Server, engine: Engine, adapters: list[str], clients: int, requests: int) -> Counter[str]:
    """`engine` has the server's model and `adapters`. Returns how many requests ended in each way."""
    cases = [make_case(number, adapters) for number in range(requests)]

    def send(number: int) -> tuple[int, Any] | None:
        case = cases[number]
        if number % 10 == 7:
            drop(server, case, number // 10)
            return None
        return server.call(case.url, malformed(case, number // 10) if number % 10 == 3 else case.body)

    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(send, range(requests)))
    metrics = server.wait_until_idle()
    require(not any('status="5' in name for name in metrics), f"the server counted a 5xx: {metrics}")
    counts: Counter[str] = Counter()
    for number, (case, reply) in enumerate(zip(cases, replies, strict=True)):
        if reply is None:
            counts["dropped"] += 1
        elif number % 10 == 3:
            require(400 <= reply[0] < 500 and reply[1]["error"]["message"], f"request {number} got {reply}")
            counts["refused"] += 1
        else:
            require(reply[0] == 200, f"request {number} got {reply}")
            (solo,) = (engine.embed if case.url == EMBEDDINGS else engine.generate)([case.request])
            counts[verdict := compare(case, reply[1], solo)] += 1
            if verdict != "matched":
                print(f"Request {number} {verdict}. Alone, its top tokens were {solo.top_logprobs}")
            require(verdict != "DIFFERED", f"request {number} got {reply}, and alone {solo}")
    return counts


def run_check(scratch: Path, clients: int, requests: int) -> None:
    model = write_idefics3(scratch / "model")
    adapters = {f"a{seed}": write_adapter(scratch / str(seed), model, seed=seed) for seed in range(5)}
    # Fewer slots than adapters, and too few pages for a full batch.
    options: dict[str, Any] = {"max_loras": 4, "max_num_seqs": 16, "max_num_batched_tokens": 32}
    options |= {"max_model_len": 256, "kv_cache_memory_bytes": 2**20}
    with (
        closing(Server(model, *as_flags(adapters, options))) as server,
        Engine(model, adapters=adapters, enable_prefix_caching=False, **options) as engine,
    ):
        counts = check(server, engine, list(adapters), clients, requests)
        metrics = server.metrics()
    print(f"{clients} clients, {requests} requests:", ", ".join(f"{n} {name}" for name, n in counts.items()))
    shown = ("kv_pages", "kv_pages_free", "preemptions_total", "cached_tokens_total", "adapter_loads_total")
    print("No 5xx.", ", ".join(f"{name} {metrics[name]:.0f}" for name in shown))


def run_throughput(
    scratch: Path,
    model: str,
    *,
    rounds: int,
    requests: int,
    prompt_tokens: int,
    new_tokens: int,
    **options: Any,
) -> None:
    folder = locate(model)
    adapters = {
        f"a{seed}": write_adapter(scratch / str(seed), folder, rank=16, seed=seed) for seed in range(8)
    }
    names = [f"a{number % len(adapters)}" for number in range(requests)]
    sampling: dict[str, Any] = {"max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    rng = np.random.default_rng(0)
    options["dtype"] = "float32"

    def in_python(prompts: list[list[int]]) -> int:
        batch = [Request(prompt, adapter=name) for prompt, name in zip(prompts, names, strict=True)]
        return sum(
            len(each.token_ids) for each in engine.generate(batch, SamplingParams(**sampling), progress=False)
        )

    def over_http(prompts: list[list[int]], **extra: Any) -> int:
        def ask(prompt: list[int], name: str) -> int:
            status, answer = server.call(COMPLETIONS, {"model": name, "prompt": prompt, **sampling, **extra})
            require(status == 200, str(answer))
            return (answer[-1] if extra else answer)["usage"]["completion_tokens"]

        with ThreadPoolExecutor(requests) as pool:
            return sum(pool.map(ask, prompts, names))

    ways: dict[str, Callable[[list[list[int]]], int]] = {
        "Python API": in_python,
        "server": over_http,
        "server, streamed": lambda prompts: over_http(
            prompts, stream=True, stream_options={"include_usage": True}
        ),
    }
    rates: dict[str, list[float]] = {name: [] for name in ways}
    with Engine(folder, adapters=adapters, **options) as engine:
        engine.warmup()
        with closing(Server(folder, "--warmup", *as_flags(adapters, options))) as server:
            for _ in range(1 + rounds):  # the first round loads the adapters, and is not counted
                for name, way in ways.items():
                    prompts = rng.integers(
                        0, vocab_size, (requests, prompt_tokens)
                    ).tolist()  # none is cached
                    start = time.perf_counter()
                    require(way(prompts) == requests * new_tokens, "an answer is short")
                    rates[name].append(requests * new_tokens / (time.perf_counter() - start))
    for name, (_, *each) in rates.items():
        share = statistics.median(each) / statistics.median(rates["Python API"][1:])
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(
            f"{name:<17}{statistics.median(each):8.1f} tokens/s ({spread}), {share:.0%} of the Python API's"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(required=True)
    workload = {"requests": 32, "prompt-tokens": 128, "new-tokens": 64}
    defaults: list[tuple[str, Any, dict[str, Any]]] = [
        ("check", run_check, {"clients": 64, "requests": 2000}),
        (
            "throughput",
            run_throughput,
            {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "rounds": 5, **workload},
        ),
    ]
    for name, function, flags in defaults:
        mode = modes.add_parser(name)
        mode.set_defaults(function=function)
        for flag, default in flags.items():
            mode.add_argument(f"--{flag}", type=type(default), default=default, help="default: %(default)s")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        options.pop("function")(Path(scratch), **options)


if __name__ == "__main__":
    main()
