"""The start-up check of each kernel against its twin, on a pretend Hopper whose kernels the tests supply."""

import functools
import json
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxmm import Engine, JaxmmError
from jaxmm.models import family_of
from jaxmm.runtime.kernels import KernelChoice, Kernels
from pallas_kernels.lora import xla as lora_twin
from pallas_kernels.paged_attention import xla as attention_twin

H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0")


def slightly_wrong(twin, *arguments, **options):
    return twin(*arguments, **options).at[3].multiply(1.2)


def broken(twin, *arguments, **options):
    raise RuntimeError("ptxas failed")


@pytest.fixture
def choose(tiny_llama, monkeypatch):
    config = json.loads((tiny_llama / "config.json").read_text())
    model = family_of(config).build(config)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))

    def choose(option, *, attend=None, add=None, dtype="bfloat16"):
        for package, twin, name, fault in [
            ("paged_attention", attention_twin, "attend", attend),
            ("lora", lora_twin, "add", add),
        ]:
            kernel = functools.partial(fault, getattr(twin, name)) if fault else getattr(twin, name)
            version = SimpleNamespace(plan=twin.plan, unsupported=lambda **_: None, **{name: kernel})
            monkeypatch.setitem(sys.modules, f"pallas_kernels.{package}.hopper", version)
        choice = KernelChoice(option, model, H100, jnp.dtype(dtype))
        choice.check_lora(model.decoder.layers[0].attention.qkv, 16)
        return choice

    return choose


def test_kernels_that_agree_are_used_in_bfloat16_only(choose):
    assert choose("auto").kernels == Kernels(attention="hopper", lora="hopper")
    assert choose("auto", dtype="float32").name == "xla"


def test_auto_warns_and_falls_back(choose, caplog):
    assert choose("auto", attend=broken, add=slightly_wrong).name == "xla"
    assert "paged attention kernel cannot run (RuntimeError: ptxas failed)" in caplog.text
    assert "multi-LoRA kernel differs" in caplog.text


def test_pallas_raises(choose, tiny_llama):
    with pytest.raises(JaxmmError, match="paged attention kernel differs"):
        choose("pallas", attend=slightly_wrong)
    with pytest.raises(JaxmmError, match="need a Hopper GPU"):
        Engine(tiny_llama, kernels="pallas")
