"""Paged attention and multi-LoRA products: one entry point each, over an XLA and a Hopper version."""

from typing import Literal

# "hopper" imports Mosaic GPU, which needs JAX 0.11.2 or newer.
Backend = Literal["xla", "hopper"]
