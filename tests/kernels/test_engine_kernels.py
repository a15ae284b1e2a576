"""The kernels on the engine's own path: interpreted in a tiny model, and compiled at a 7B model's shapes."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_checks.catalogue import LAYER_7B
from gpu_checks.engines import Workload, teacher_forced_errors

from jaxmm import Request
from jaxmm.adapters.banks import slot_shapes
from jaxmm.models import llama
from jaxmm.models.family import linears
from jaxmm.runtime.kernels import Kernels
from jaxmm.runtime.packing import pack
from jaxmm.runtime.step import StepState, run_step
from pallas_kernels.lora import Bank
from tests.kernels.harness import NEEDS_KERNELS, compile_for_sm90, no_races, recorded_kernels

pytestmark = NEEDS_KERNELS


def test_interpreted_engine_matches_xla(tmp_path):
    workload = Workload(
        vision=True, config={"num_hidden_layers": 1}, requests=4, prompt_tokens=20, new_tokens=3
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
    assert stats["kernels"] == "interpret" and stats["images_encoded"] == 2
    assert ran.count("paged_attention") == stats["steps"]
    # Four projections in the layer, and the head.
    assert ran.count("lora_shrink") == ran.count("lora_expand") == 5 * stats["steps"]


@functools.cache
def compile_7b_step(tokens, pages):
    """Two layers and the head, with a rank-16 bank on every projection."""
    shaped = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    model = llama.FAMILY.build({**LAYER_7B, "vocab_size": 152064, "num_hidden_layers": 2})
    config = model.decoder.config
    leaves, structure = jax.tree.flatten(model)
    weights = [shaped(leaf.shape) for leaf in leaves]
    banks = {
        path: Bank(*(shaped((8, *shape)) for shape in slot_shapes(linear, 16)))
        for path, linear in linears(model).items()
    }
    state = StepState([shaped(config.pool_shape(pages, 16))] * 2, shaped((64, 152064), dtype=np.int32))
    features = shaped((tokens, config.hidden_size))
    batch = pack([], features, num_tokens=tokens, max_num_seqs=64, max_model_len=32768)
    kernels = Kernels(attention="hopper", lora="hopper")
    return compile_for_sm90(run_step, weights, banks, state, batch, structure=structure, kernels=kernels)


@pytest.mark.parametrize("tokens", [64, 4096], ids=["decode", "prefill"])
def test_a_7b_step_compiles_for_sm90_without_spills(tokens):
    compiled, reports = compile_7b_step(tokens, pages=40_000)
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == 2 + 2 * 9
    assert {report.name for report in reports} == {"paged_attention", "lora_shrink", "lora_expand"}
    assert not any(report.spilled_bytes for report in reports), reports
    one_pool = 40_000 * 2 * 4 * 16 * 128 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < one_pool


def test_temporary_memory_does_not_grow_with_the_pool():
    small, large = (compile_7b_step(64, pages=pages)[0].memory_analysis() for pages in (4_000, 40_000))
    assert large.temp_size_in_bytes <= 1.01 * small.temp_size_in_bytes
