"""Which checks run, and at what sizes. Nothing here touches a device until a check is called."""

import platform
from functools import partial
from typing import Any

import jax

from gpu_checks.cases import AttentionCase, LoraCase
from gpu_checks.engines import Workload, check_engine
from gpu_checks.operations import check_kernel, check_tower_attention
from gpu_checks.supervisor import Check, Outcome

# Qwen2-VL-7B's decoder layer.
LAYER_7B: dict[str, Any] = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


def describe_machine() -> Outcome:
    device = jax.local_devices()[0]
    versions = {"jax": jax.__version__, "python": platform.python_version()}
    return {"status": "passed", "platform": device.platform, "device": device.device_kind, **versions}


def gpu_checks() -> dict[str, Check]:
    attention = partial(AttentionCase, kv_heads=4, group_size=7, head_dim=128, max_sequences=64)
    edges = [(1, 1), (1, 16), (1, 17), (1, 64), (1, 65), (70, 70), (33, 500)]
    lora = partial(LoraCase, in_features=3584, slots=8)
    decode = [(8 * slot, 8 * slot + 8, slot) for slot in range(8)]
    prefill = [(500 * slot + 30, 500 * slot + 500, slot) for slot in range(8)]
    cases: dict[str, AttentionCase | LoraCase] = {
        "attention: edges, head size 64": AttentionCase(edges, 128, kv_heads=3),
        "attention: edges, head size 256": AttentionCase(edges, 128, group_size=1, head_dim=256),
        "attention: 7B, decode 64 x 4096": attention([(1, 4096)] * 64, 64),
        "attention: 7B, prefill 4 x 1024": attention([(1024, 1024)] * 4, 4096),
        "LoRA: 2 rows, rank 32": LoraCase([(1, 2, 3)], 2, 576, (576, 192, 192), rank=32),
        "LoRA: 100 rows, rank 256": LoraCase([(3, 4, 1), (4, 90, 0)], 100, 1536, (256, 256), rank=256),
        "LoRA: 7B QKV, decode, rank 16": lora(decode, 64, parts=(3584, 512, 512)),
        "LoRA: 7B down, decode, rank 64": lora(decode, 64, in_features=18944, parts=(3584,), rank=64),
        "LoRA: 7B gate and up, prefill, rank 16": lora(prefill, 4096, parts=(18944, 18944)),
    }
    tiny_vlm = Workload(vision=True, requests=8, prompt_tokens=40, new_tokens=8)
    large = Workload(config={**LAYER_7B, "vocab_size": 8192}, requests=32, prompt_tokens=128, new_tokens=32)
    return {
        **{name: partial(check_kernel, case, interpret=False) for name, case in cases.items()},
        "tower: cuDNN attention, 4 x 1024": partial(check_tower_attention, (4, 1024, 12, 64), "cudnn"),
        "engine: tiny vision-language model": partial(check_engine, tiny_vlm, "pallas"),
        "engine: two 7B layers, 32 x (128 + 32)": partial(check_engine, large, "pallas"),
    }


def toy_checks() -> dict[str, Check]:
    attention = AttentionCase([(1, 70), (5, 5)], 8, kv_heads=1, max_sequences=2)
    config = {"num_hidden_layers": 1, "num_key_value_heads": 1}
    workload = Workload(
        config=config, targets="o_proj", requests=2, prompt_tokens=3, new_tokens=2, step_tokens=2
    )
    return {
        "attention": partial(check_kernel, attention, interpret=True),
        "LoRA": partial(check_kernel, LoraCase([(1, 2, 3)], 2), interpret=True),
        "tower: XLA attention": partial(check_tower_attention, (1, 16, 2, 32), "xla"),
        "engine": partial(check_engine, workload, "interpret"),
    }
