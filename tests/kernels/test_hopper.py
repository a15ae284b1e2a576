"""What only the Hopper versions promise: their limits, their work, and that they compile for an H100."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_checks.cases import AttentionCase, LoraCase

from pallas_kernels.lora import plan_lora
from pallas_kernels.paged_attention import plan_attention
from tests.kernels.harness import NEEDS_KERNELS, compile_for_sm90, interpreted

pytestmark = NEEDS_KERNELS


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (AttentionCase([], tokens=2, head_dim=80), "head size 80"),
        (AttentionCase([], tokens=2, dtype="float32"), "queries is float32"),
        (LoraCase([], rows=2, rank=8), "rank 8"),
        (LoraCase([], rows=2, parts=(64, 100)), "width 100"),
        (LoraCase([], rows=2, in_features=48), "width 48"),
        (LoraCase([], rows=2, parts=(64,) * 4), "4 fused projections"),
        (LoraCase([], rows=2, dtype="float32"), "y is float32"),
    ],
)
def test_what_cannot_run_is_named(case, message):
    with pytest.raises((ValueError, TypeError), match=message):
        case.run(*case.operands(), backend="hopper")


def test_attention_reads_only_visible_keys_and_a_decoding_sequence_once():
    decoding = [(1, 100 + n) for n in range(16)]
    batch = AttentionCase([*decoding, (20, 30)], tokens=64, max_sequences=32).operands()[-1]
    plan = jax.jit(functools.partial(plan_attention, num_tokens=64, group_size=7, backend="hopper"))(batch)
    key_counts = np.trim_zeros(np.asarray(plan.key_counts)).tolist()
    assert key_counts == [*range(100, 116), 20, 29, 30]


def test_base_rows_make_no_lora_work():
    segments = LoraCase([(70, 130, 1), (130, 131, 2)], rows=256).operands()[-1]
    plan = jax.jit(functools.partial(plan_lora, num_rows=256, backend="hopper"))(segments)
    assert np.diff(plan.first_items).tolist() == [0, 1, 2, 0]
    assert np.sum(plan.tiles < 4) == 3


def test_a_read_that_overtakes_its_copy_is_reported():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def kernel(source, output, tile, barrier):
        plgpu.copy_gmem_to_smem(source, tile, barrier)
        output[...] = tile[...]
        plgpu.barrier_wait(barrier)

    x = np.ones(128, np.float32)
    with pytest.raises(Exception, match="RACE DETECTED"), interpreted():
        scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
        np.asarray(
            plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype), scratch_types=scratch)(x)
        )


def test_spills_are_reported():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def crowded(source, output):
        values = source[...]  # 320 registers a thread, all live across the loop
        output[...] = jax.lax.fori_loop(0, source[0].astype(jnp.int32), lambda _, v: v * v, values)

    x = jax.ShapeDtypeStruct((128 * 320,), jnp.float32)
    _, [report] = compile_for_sm90(plgpu.kernel(crowded, out_type=x), x)
    assert report.spilled_bytes > 0


# The engine's test compiles a 7B model's shapes; these are the other corners.
COMPILED_CASES = {
    "attention, head size 64": AttentionCase([], tokens=8192, kv_heads=3, group_size=3, max_sequences=256),
    "attention, head size 256": AttentionCase([], tokens=1, group_size=4, head_dim=256),
    "LoRA, narrow parts": LoraCase([], rows=8192, in_features=576, parts=(576, 192, 192), rank=64),
    "LoRA, one row": LoraCase([], rows=1, in_features=576, parts=(49280,), rank=32),
    "LoRA, the largest rank": LoraCase([], rows=64, in_features=1536, parts=(256, 128, 128), rank=256),
}


@pytest.mark.parametrize("case", COMPILED_CASES.values(), ids=COMPILED_CASES)
def test_compiles_for_sm90_without_spills(case):
    _, reports = compile_for_sm90(functools.partial(case.run, backend="hopper"), *case.operands())
    expected = ["paged_attention"] if isinstance(case, AttentionCase) else ["lora_expand", "lora_shrink"]
    assert sorted(report.name for report in reports) == expected
    assert not any(report.spilled_bytes for report in reports), reports
