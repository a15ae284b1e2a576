"""The kernels on the engine's own path: interpreted in tiny models, and compiled at real models' shapes."""

import collections
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpu_checks.engines import Workload, check_engine, teacher_forced_errors
from random_models import write_gemma2, write_minicpm3

from jaxmm import Request
from jaxmm.runtime.kernels import Kernels
from tests.kernels.harness import NEEDS_KERNELS, absent_gpus, no_races, recorded_kernels
from tests.kernels.resources import MODELS, compile_step
from tests.lowering import lower_step

pytestmark = NEEDS_KERNELS


def test_interpreted_engine_matches_xla(tmp_path):
    workload = Workload(
        vision=True, config={"num_hidden_layers": 1}, requests=3, prompt_tokens=9, new_tokens=3, step_tokens=4
    )
    workload.write(tmp_path)
    requests = workload.make_requests()
    with workload.open_engine(tmp_path, "float32", "xla") as engine:
        exact = workload.generate(engine, requests)
        base = workload.generate(
            engine, [Request(r.prompt, images=r.images, adapter="base") for r in requests]
        )
    with workload.open_engine(tmp_path, "bfloat16", "xla") as engine:
        xla_errors = teacher_forced_errors(workload.generate(engine, requests), exact)
    with (
        no_races(),
        recorded_kernels() as ran,
        workload.open_engine(tmp_path, "bfloat16", "interpret") as engine,
    ):
        errors = teacher_forced_errors(workload.generate(engine, requests), exact)
        stats = engine.stats()

    for phase in ("prefill", "decode"):
        assert errors[phase] <= 2 * xla_errors[phase] < math.inf
    # Leaving the adapters out would show.
    assert teacher_forced_errors(base, exact)["prefill"] > 10 * xla_errors["prefill"]
    assert stats["kernels"] == "interpret" and stats["images_encoded"] == 1
    assert ran.count("paged_attention") == stats["steps"]
    assert ran.count("lora_shrink") == ran.count("lora_expand") >= 4 * stats["steps"]


@pytest.mark.parametrize(("write", "layers"), [(write_gemma2, 2), (write_minicpm3, 1)])
def test_other_attention_matches_xla(write, layers):
    """The prompt is longer than Gemma's window, which only the first of its layers has."""
    sizes = {"requests": 1, "prompt_tokens": 32, "new_tokens": 4, "step_tokens": 4}
    workload = Workload(write_text_model=write, config={"num_hidden_layers": layers}, adapters=False, **sizes)
    with no_races(), recorded_kernels() as ran:
        outcome = check_engine(workload, "interpret")
    assert outcome["status"] == "passed" and outcome["error"] > 0, outcome
    assert set(ran) == {"paged_attention"}


# `python -m tests.kernels.resources` compiles every model in every bucket, for every architecture.
@pytest.mark.parametrize(
    ("model", "tokens", "rank"),
    [
        ("Llama-2-7B", 1, 0),
        ("SmolLM2-135M", 512, 0),
        ("Qwen2-VL-2B", 8, 0),
        ("Molmo-7B-D", 4096, 16),
        ("Gemma-2-2B", 4096, 0),
        ("MiniCPM3-4B", 64, 0),
    ],
)
def test_a_step_compiles_for_sm90_without_spills_or_a_copy_of_the_pool(model, tokens, rank):
    compiled, reports = compile_step(model, 90, tokens=tokens, rank=rank, pages=40_000)
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == (1 + 2 * 4 if rank else 1)
    assert reports and not any(report.spilled_bytes for report in reports), reports
    one_pool = 2 * math.prod(MODELS[model]().decoder.config.pool_shape(40_000, 16))
    assert compiled.memory_analysis().temp_size_in_bytes < one_pool / 2


def test_a_step_compiles_for_sm86():
    arguments = ["--architectures", "86", "--models", "Gemma-2-2B", "--tokens", "64", "--ranks", "16"]
    command = [sys.executable, "-m", "tests.kernels.resources", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"sm_86 \| Gemma-2-2B( \| \d+ / \d+){3} \| 0 \|", done.stdout), done.stdout


@pytest.mark.parametrize("adapters", [{"rank": 0}, {"rank": 16, "dora": True}], ids=["base", "DoRA"])
def test_a_sharded_step_has_two_all_reduces_a_layer_and_one_for_the_embedding(adapters):
    model, kernels = MODELS["Qwen2-VL-2B"](layers=2), Kernels(attention="hopper", lora="hopper")
    with absent_gpus(90, 2) as devices:
        lowered = lower_step(model, kernels=kernels, tokens=64, pages=100, devices=devices, **adapters)
    # Layers share one function, so what counts is the program with its calls inlined.
    counts = inlined_operations(lowered)
    assert counts["mosaic_gpu"] == 2 * (1 + 2 * 4 if adapters["rank"] else 1)
    assert counts["all_reduce"] == 2 * 2 + 1
    assert not counts.keys() & {"all_gather", "all_to_all", "reduce_scatter", "collective_permute"}


def inlined_operations(lowered):
    bodies = dict(re.findall(r"\n  func\.func \w+ @([\w.]+)(.*?)\n  }", lowered.as_text(), re.DOTALL))

    def count(name):
        own = collections.Counter(
            re.findall(r"(?:stablehlo\.|@(?=mosaic_gpu))(mosaic_gpu|\w+)", bodies[name])
        )
        return sum(map(count, re.findall(r"\bcall @([\w.]+)", bodies[name])), own)

    return count("main")
