"""On the CPU's kernels, a request's tokens and log-probabilities do not depend on its company."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxmm import Request
from jaxmm.runtime import programs
from scripts.random_models import write_adapter, write_llama
from tests.support.engines import (
    GREEDY,
    PAGE_BYTES,
    assert_adapted,
    assert_differ,
    picture,
    small_engine,
    tokens,
)
from tests.support.families import FAMILIES
from tests.support.rich_adapters import write_adapters

# Between them, these have every kind of layer and of attention.
IN_CI = {"llama", "minicpm3", "qwen2_5_vl", "qwen3_5_moe_text", "gemma3", "gemma4_moe", "molmo_o"}
UNDER_EVERY_JAX = {"llama", "qwen3_5_moe_text"}
SAMPLERS = [
    replace(GREEDY, logprobs=0),
    replace(GREEDY, prompt_logprobs=2),
    replace(GREEDY, temperature=0.9, top_p=0.8, top_k=50, seed=1, logprobs_mode="processed_logprobs"),
    replace(
        GREEDY,
        temperature=1.3,
        seed=2,
        frequency_penalty=0.3,
        repetition_penalty=1.1,
        logprobs_mode="processed_logprobs",
    ),
]
ROOMY = {"max_model_len": None, "kv_cache_memory_bytes": 2**23}


@pytest.fixture(autouse=True)
def optimised_programs(monkeypatch):
    """Only optimised code, which users run and other tests do not, rounds differently from shape to shape."""
    monkeypatch.setitem(programs.CPU_OPTIONS, "xla_backend_optimization_level", 3)
    if jax.__version_info__ < (0, 11):
        monkeypatch.setitem(programs.CPU_OPTIONS, "xla_cpu_use_fusion_emitters", True)


def bits(results):
    return [
        (x.token_ids, x.logprobs, x.top_logprobs, x.prompt_logprobs, x.top_prompt_logprobs) for x in results
    ]


def cases():
    assert FAMILIES.keys() >= IN_CI
    for name in FAMILIES:
        marks = [] if name in IN_CI else [pytest.mark.thorough]
        if name not in UNDER_EVERY_JAX:
            marks.append(pytest.mark.once)
        yield pytest.param(name, marks=marks)


@pytest.mark.parametrize("family", list(cases()))
def test_a_request_has_the_same_bits_alone_and_in_any_batch(family, tmp_path, monkeypatch):
    if family != "llama":  # Each bucket takes seconds to compile, and the extremes differ most.
        monkeypatch.setattr("jaxmm.runtime.shapes.buckets", lambda largest, on_cpu: [1, largest])
    model = FAMILIES[family].write(tmp_path / "model")
    adapters, has_tower = write_adapters(model, tmp_path)
    rng, names = np.random.default_rng(0), [None, *adapters]
    start = rng.integers(50, 256, 140).tolist()
    requests = [
        Request(
            start[:length] + rng.integers(50, 256, 3).tolist(), adapter=names[n % 3], params=SAMPLERS[n % 4]
        )
        for n, length in enumerate([140, 140, 140, 70, 37, 20, 0, 66])
    ]
    requests += [
        Request("Describe", images=[picture(n)], adapter=names[n], params=GREEDY)
        for n in range(3 * has_tower)
    ]

    # Alone, in short chunks, with nothing cached and no other adapter registered.
    alone = {}
    for name in names:
        options = {"adapters": {name: adapters[name]} if name else {}, "enable_prefix_caching": False}
        with small_engine(model, max_num_batched_tokens=16, **options, **ROOMY) as engine:
            alone |= {n: engine.generate(each)[0] for n, each in enumerate(requests) if each.adapter == name}
    alone = [alone[n] for n in range(len(requests))]
    for adapted in alone[1:3]:
        assert_differ(adapted, alone[0])

    options = {"max_num_batched_tokens": 100, "max_num_seqs": 16, "max_loras": 3}
    with small_engine(model, adapters=adapters, **options, **ROOMY) as engine:
        assert bits(engine.generate(requests)) == bits(alone)
        order = rng.permutation(len(requests))
        again = engine.generate([requests[n] for n in order])
        assert bits(again) == bits(alone[n] for n in order)
        assert sum(each.cached_tokens for each in again) > 100


def test_scoring_an_answer_gives_the_bits_that_generating_it_gave(llama):
    request = Request(tokens(0, 21), adapter="all")
    [answer] = llama.generate(request, replace(GREEDY, max_tokens=40))
    assert_adapted(llama, [request], [answer])
    whole = Request(answer.prompt_token_ids + answer.token_ids, adapter="all")
    [scored] = llama.generate(whole, replace(GREEDY, max_tokens=1, prompt_logprobs=0))
    assert scored.prompt_logprobs[21:] == answer.logprobs


def test_another_adapters_larger_rank_changes_no_bit(llama, tiny_llama, llama_adapters):
    request = Request(tokens(5, 30), adapter="attention")
    with small_engine(tiny_llama, adapters={"attention": llama_adapters["attention"]}) as engine:
        assert engine.stats()["adapter_bank_bytes"] < llama.stats()["adapter_bank_bytes"] / 4
        results = engine.generate(request, GREEDY)
    assert bits(results) == bits(llama.generate(request, GREEDY))
    assert_adapted(llama, [request], results)


@pytest.mark.once
@pytest.mark.parametrize("options", [{"quantization": "bitsandbytes"}, {"tensor_parallel_size": 2}], ids=str)
def test_pre_emption_changes_no_bit(tiny_llama, llama_adapters, options):
    names, params = [None, *llama_adapters], replace(GREEDY, max_tokens=60)
    requests = [Request(tokens(n, 20 + 5 * n), adapter=names[n % 4]) for n in range(8)]
    pool_bytes = 12 * PAGE_BYTES // options.get("tensor_parallel_size", 1)
    limits = {"max_model_len": 128, "kv_cache_memory_bytes": pool_bytes}
    with small_engine(tiny_llama, adapters=llama_adapters, **limits, **options) as engine:
        together = engine.generate(requests, params)
        assert engine.stats()["preemptions"] > 0
        assert bits(together) == bits(engine.generate(each, params)[0] for each in requests)
        assert_adapted(engine, requests, together)


PROGRAM = """
import json, sys
from jaxmm import Engine, Request, SamplingParams
engine = Engine(sys.argv[1], adapters={"a": sys.argv[2]}, max_num_batched_tokens=256, max_num_seqs=4)
requests = [Request(list(range(50, end)), adapter=name) for end in (200, 57) for name in ("a", None)]
print(json.dumps([x.logprobs for x in engine.generate(requests, SamplingParams(max_tokens=9, logprobs=0))]))
"""


@pytest.mark.once
def test_the_number_of_threads_changes_no_bit(tmp_path):
    """The model is wide enough for every kernel to be shared out."""
    model = write_llama(tmp_path / "model", hidden_size=512, intermediate_size=1400, num_attention_heads=8)
    command = [sys.executable, "-c", PROGRAM, model, write_adapter(tmp_path / "a", model, targets="")]

    def logprobs(threads):
        variables = os.environ | {"PJRT_NPROC": str(threads), "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
        return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)

    one = logprobs(1)
    assert one[0] != one[1]
    assert logprobs(2) == logprobs(7) == one
