"""Time jaxmm beside transformers + PEFT on the CPU, in float32. Needs the dev extra, and idle cores.

    python scripts/bench_cpu.py [--workload A] [--repeats 3] [--scaling]

Both sides are warm, take turns on the same prompts, and must give the same tokens. Each round has new
random prompts, so that the prefix cache is on but never hits.
"""

import argparse
import dataclasses
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import peft
import torch
import transformers
from random_models import write_adapter, write_llama

from jaxmm.checkpoints import locate
from jaxmm.engine import Engine
from jaxmm.request import Request, SamplingParams

NEAR_TIE = 2e-3  # in log-probability; below this, rounding may choose either token
TokenIds = list[int]
T = TypeVar("T")


@dataclass(frozen=True)
class Workload:
    """Random prompts that take turns over random adapters, which cover every linear layer but the head."""

    model: str
    num_requests: int
    prompt_tokens: int
    new_tokens: int
    num_adapters: int
    rank: int = 16


WORKLOADS = {
    "A": Workload(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        num_requests=32,
        prompt_tokens=128,
        new_tokens=64,
        num_adapters=8,
    ),
}


class Job:
    """A workload's files, and its requests as jaxmm runs them."""

    def __init__(self, workload: Workload, scratch: Path) -> None:
        self.workload = workload
        self.folder = locate(workload.model)
        self.config = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
        self.adapters = {
            f"adapter{seed}": write_adapter(scratch / str(seed), self.folder, rank=workload.rank, seed=seed)
            for seed in range(workload.num_adapters)
        }
        names = list(self.adapters) or ["base"]
        self.adapter_names = [names[index % len(names)] for index in range(workload.num_requests)]
        self._rng = np.random.default_rng(0)

    def new_prompts(self) -> list[TokenIds]:
        shape = (self.workload.num_requests, self.workload.prompt_tokens)
        return self._rng.integers(64, self.config["vocab_size"], shape).tolist()  # special tokens come first

    def warm_engine(self, **options: Any) -> Engine:
        engine = Engine(self.folder, adapters=self.adapters, dtype="float32", **options)
        self.generate(engine, self.new_prompts())
        return engine

    def generate(self, engine: Engine, prompts: list[TokenIds], *, adapted: bool = True) -> list[TokenIds]:
        requests = [
            Request(prompt, adapter=name if adapted else "base")
            for prompt, name in zip(prompts, self.adapter_names, strict=True)
        ]
        params = SamplingParams(max_tokens=self.workload.new_tokens, ignore_eos=True)
        results = engine.generate(requests, params, progress=False)
        require(not any(result.cached_tokens for result in results), "the prefix cache was hit")
        require(all(len(result.token_ids) == params.max_tokens for result in results), "an answer is short")
        return [result.token_ids for result in results]


class Peer:
    """The same job in transformers + PEFT, as one batch of mixed adapters."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(job.folder, dtype=torch.float32)
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # greedy, no stop token
        for name, folder in job.adapters.items():
            if isinstance(self._model, peft.PeftModel):
                self._model.load_adapter(folder, name)
            else:
                self._model = peft.PeftModel.from_pretrained(self._model, folder, name)
        self._model.eval()
        self.generate(job.new_prompts(), new_tokens=2)

    @torch.inference_mode()
    def generate(self, prompts: list[TokenIds], new_tokens: int) -> list[TokenIds]:
        input_ids = torch.tensor(prompts)
        output = self._model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=new_tokens,
            **self._routing(self._job.adapter_names),
        )
        return output[:, input_ids.shape[1] :].tolist()

    @torch.inference_mode()
    def shortfall(self, prompt: TokenIds, answer: TokenIds, adapter: str) -> float:
        """The most that a token of `answer` lies below the likeliest one in its place, in log-probability."""
        input_ids = torch.tensor([prompt + answer[:-1]])
        logits = self._model(input_ids, logits_to_keep=len(answer), **self._routing([adapter])).logits[0]
        return float((logits.amax(dim=1) - logits[range(len(answer)), answer]).max())

    def _routing(self, names: list[str]) -> dict[str, list[str]]:
        return {"adapter_names": names} if self._job.adapters else {}


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise SystemExit(f"The benchmark is invalid: {failure}.")


def timed(function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def check_answers(
    job: Job, peer: Peer, prompts: list[TokenIds], ours: list[TokenIds], theirs: list[TokenIds]
) -> int:
    """Require our answers to be the peer's up to near-ties. Returns how many are the same to the token."""
    different = [index for index in range(len(prompts)) if ours[index] != theirs[index]]
    for index in different:
        # After a near-tie the two answers part for good, so the peer scores ours token by token.
        for side, answer in (("jaxmm", ours[index]), ("the peer", theirs[index])):
            shortfall = peer.shortfall(prompts[index], answer, job.adapter_names[index])
            require(
                shortfall <= NEAR_TIE, f"in request {index}, {side} chose a token {shortfall:.3g} too low"
            )
    return len(prompts) - len(different)


def compare_with_peer(job: Job, repeats: int) -> None:
    peer, peer_times, our_times = Peer(job), [], []
    with job.warm_engine() as engine:
        for number in range(1, repeats + 1):
            prompts = job.new_prompts()
            peer_time, theirs = timed(peer.generate, prompts, job.workload.new_tokens)
            our_time, ours = timed(job.generate, engine, prompts)
            peer_times.append(peer_time)
            our_times.append(our_time)
            same = check_answers(job, peer, prompts, ours, theirs)
            print(
                f"round {number}: transformers + PEFT {peer_time:.2f} s, jaxmm {our_time:.2f} s; "
                f"{same} answers are identical and {len(prompts) - same} part at a near-tie",
                flush=True,
            )
        if job.adapters:
            base = job.generate(engine, prompts, adapted=False)
            changed = {name for index, name in enumerate(job.adapter_names) if ours[index] != base[index]}
            require(changed == set(job.adapter_names), "an adapter gave only the base model's answers")
            print("every adapter's answers differ from the base model's")
    peer_time, our_time = statistics.median(peer_times), statistics.median(our_times)
    print(
        f"median of {repeats}: transformers + PEFT {peer_time:.2f} s, jaxmm {our_time:.2f} s, "
        f"{peer_time / our_time:.2f} times as fast"
    )


def mean_step_time(job: Job, engine: Engine) -> float:
    steps_before = engine.stats()["steps"]
    seconds, _ = timed(job.generate, engine, job.new_prompts())
    require(engine.stats()["preemptions"] == 0, "the pool is too small for the workload")
    return seconds / (engine.stats()["steps"] - steps_before)


def measure_scaling(job: Job, repeats: int) -> None:
    """Print the mean step time with each limit as it is and ten times as large."""
    config, workload = job.config, job.workload
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    bytes_per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim * 4
    live_tokens = workload.num_requests * (workload.prompt_tokens + workload.new_tokens)
    limits = {
        "kv_cache_memory_bytes": max(live_tokens, config["max_position_embeddings"])
        * 5
        // 4
        * bytes_per_token,
        "max_model_len": config["max_position_embeddings"] // 10,
        "max_loras": max(workload.num_adapters, 1),
    }
    print(f"mean step time, median of {repeats} alternating runs:")
    with job.warm_engine(**limits) as small:
        for name, value in limits.items():
            with job.warm_engine(**{**limits, name: 10 * value}) as large:
                times = [[mean_step_time(job, small), mean_step_time(job, large)] for _ in range(repeats)]
            before, after = 1000 * np.median(times, axis=0)
            change = f"{before:.1f} -> {after:.1f} ms ({after / before - 1:+.1%})"
            print(f"{name} {value:,} -> {10 * value:,}: {change}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all of them")
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds (default: 3)")
    parser.add_argument("--scaling", action="store_true", help="time jaxmm's step as its limits grow tenfold")
    parser.add_argument("--toy", action="store_true", help="try the script out on a tiny random model")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    jax.config.update("jax_platforms", "cpu")
    libraries = (f"{library.__name__} {library.__version__}" for library in (jax, torch, transformers, peft))
    print(f"{os.cpu_count()} cores", *libraries, sep=", ")
    for name in options.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            workload = WORKLOADS[name]
            if options.toy:
                model = str(write_llama(Path(scratch, "model")))
                workload = dataclasses.replace(workload, model=model, prompt_tokens=8, new_tokens=8)
            print(f"\n{name}: {workload}", flush=True)
            measure = measure_scaling if options.scaling else compare_with_peer
            measure(Job(workload, Path(scratch)), options.repeats)


if __name__ == "__main__":
    main()
