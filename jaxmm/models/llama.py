"""Llama, and models that use its architecture, such as SmolLM2."""

from typing import Any

from jaxmm.layers.basic import ACTIVATIONS
from jaxmm.layers.decoder import Decoder, DecoderConfig
from jaxmm.layers.rotary import llama3_frequencies, plain_frequencies
from jaxmm.models.family import Family, Model, layer_names
from jaxmm.models.settings import Settings


def decoder_config(settings: Settings) -> DecoderConfig:
    settings.require(is_causal=True, sliding_window=None, attention_chunk_size=None, per_layer_config={})
    hidden_size, num_heads = settings.size("hidden_size", 4096), settings.size("num_attention_heads", 32)
    num_kv_heads = settings.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise settings.error("num_key_value_heads", f"it must divide the {num_heads} attention heads")
    head_dim = settings.size("head_dim", hidden_size // num_heads)
    max_positions = settings.size("max_position_embeddings", 2048)
    return DecoderConfig(
        vocab_size=settings.size("vocab_size", 32000),
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size", 11008),
        num_layers=settings.size("num_hidden_layers", 32),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        rotary_frequencies=_rotary_frequencies(settings, head_dim, max_positions),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        activation=settings.choice("hidden_act", "silu", ACTIVATIONS),
        attention_bias=settings.flag("attention_bias", False),
        mlp_bias=settings.flag("mlp_bias", False),
    )


def _rotary_frequencies(settings: Settings, head_dim: int, max_positions: int) -> tuple[float, ...]:
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters, and reads both spellings.
    rope = settings.section("rope_scaling" if "rope_scaling" in settings else "rope_parameters")
    settings.require(partial_rotary_factor=1)
    rope.require(partial_rotary_factor=1)
    frequencies = plain_frequencies(head_dim, rope.number("rope_theta", settings.number("rope_theta", 1e4)))
    kind = rope.choice(
        "rope_type" if "rope_type" in rope else "type", "default", ("default", "linear", "llama3")
    )
    if kind == "linear":
        frequencies = frequencies / rope.number("factor")
    elif kind == "llama3":
        frequencies = llama3_frequencies(
            frequencies,
            factor=rope.number("factor"),
            low=rope.number("low_freq_factor"),
            high=rope.number("high_freq_factor"),
            trained_length=rope.size("original_max_position_embeddings", max_positions),
        )
    return tuple(frequencies.tolist())


def decoder_names(prefix: str) -> dict[str, tuple[str, ...]]:
    """The name map of a Llama decoder stored under `prefix`."""
    layer = {
        "attention_norm": ("input_layernorm",),
        "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "mlp.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.down": ("mlp.down_proj",),
    }
    return {
        "decoder.embedding": (f"{prefix}.embed_tokens",),
        **layer_names("decoder.layers", f"{prefix}.layers", layer),
        "decoder.norm": (f"{prefix}.norm",),
        "decoder.head": ("lm_head",),
    }


def _build(config: dict[str, Any]) -> Model:
    settings = Settings(config)
    return Model(Decoder(decoder_config(settings)), tied_head=settings.flag("tie_word_embeddings", False))


FAMILY = Family(
    build=_build,
    names=decoder_names("model"),
    spellings={name: f"model.{name}" for name in ("layers.", "embed_tokens.", "norm.")},  # saved headless
)
