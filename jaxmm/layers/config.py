"""The shape of a decoder. Families differ only in these values."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from pallas_kernels.paged_attention import AttentionSpec


class Latent(NamedTuple):
    """Latent attention's sizes. The config's `head_dim` is then the rotated part of a head."""

    query_rank: int
    kv_rank: int
    unrotated_dim: int
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int  # the head's
    extra_embedding_rows: int = 0  # a second table, of tokens that are read and never written
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    activation: str

    rotary_frequencies: tuple[float, ...]
    rotary_axes: tuple[int, ...] = ()  # with three-axis positions, the axis that each frequency follows
    rotary_amplitude: float = 1
    latent: Latent | None = None
    windows: tuple[int | None, ...] = ()  # for each layer, how many positions a query sees

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    gate_first: bool = True  # which half of the fused projection is activated

    norm_before: bool = True  # each branch normalises its input
    norm_after: bool = False  # and its output
    norm_offset: float = 0
    qk_norm: bool = False  # over the whole projection, before heads are split

    embedding_scale: float = 1
    residual_scale: float = 1
    attention_scale: float | None = None  # by default 1 / √head size
    attention_soft_cap: float | None = None
    logit_scale: float = 1  # applied to the head's input
    logit_soft_cap: float | None = None

    shards: int = 1  # above 1, the heads and `intermediate_size` here are one device's

    @property
    def embedding_rows(self) -> int:
        return self.vocab_size + self.extra_embedding_rows

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    def pool_shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        """One layer's pool. A head's page is contiguous, since kernels copy it whole."""
        if self.latent:
            return (num_pages, 1, 1, page_size, self.latent.kv_rank + self.head_dim)
        return (num_pages, 2, self.num_kv_heads, page_size, self.head_dim)

    def attention_spec(self, layer: int) -> AttentionSpec:
        head_size = self.head_dim + (self.latent.unrotated_dim if self.latent else 0)
        return AttentionSpec(
            scale=self.attention_scale or head_size**-0.5,
            soft_cap=self.attention_soft_cap,
            window=self.windows[layer] if self.windows else None,
            value_dim=self.latent.kv_rank if self.latent else None,
        )

    def stage(self, layers: range) -> "DecoderConfig":
        """A decoder of these layers only."""
        windows = self.windows[layers.start : layers.stop]
        return dataclasses.replace(self, num_layers=len(layers), windows=windows)

    def can_shard(self, shards: int) -> bool:
        kv_heads_fit = self.num_kv_heads % shards == 0 or shards % self.num_kv_heads == 0
        return kv_heads_fit and self.num_heads % shards == 0 and self.intermediate_size % shards == 0

    def shard(self, shards: int) -> "DecoderConfig":
        """One device's shard. With fewer KV heads than devices, neighbours hold copies of one."""
        return dataclasses.replace(
            self,
            num_heads=self.num_heads // shards,
            num_kv_heads=max(1, self.num_kv_heads // shards),
            intermediate_size=self.intermediate_size // shards,
            shards=shards,
        )
