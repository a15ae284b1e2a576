"""Paged attention and multi-LoRA products: one entry point each, over plain XLA and a GPU kernel."""

from typing import Literal

# The GPU back ends import Mosaic GPU, which needs JAX 0.11.2 or newer. "ampere" also serves Ada.
Backend = Literal["xla", "hopper", "ampere"]
