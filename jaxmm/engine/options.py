"""The engine's sizing options, checked."""

from dataclasses import dataclass
from numbers import Integral, Real

from jaxmm.adapters.adapter import MAX_RANK
from jaxmm.errors import InputError

CHOICES = {"dtype": ("auto", "float32", "bfloat16"), "kernels": ("auto", "xla", "pallas", "interpret")}
COUNTS = ("max_num_seqs", "max_loras", "tensor_parallel_size")
OPTIONAL_COUNTS = (
    "max_model_len",
    "max_num_batched_tokens",
    "max_cpu_loras",
    "max_lora_rank",
    "kv_cache_memory_bytes",
)


@dataclass(kw_only=True)
class Options:
    dtype: str
    kernels: str
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int | None
    max_loras: int
    max_cpu_loras: int | None
    tensor_parallel_size: int
    max_lora_rank: int | None
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None
    enable_prefix_caching: bool

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
        for name in COUNTS + OPTIONAL_COUNTS:
            value = getattr(self, name)
            if value is None and name in OPTIONAL_COUNTS:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
                raise InputError(f"{name} must be a positive integer, not {value!r}.")
            setattr(self, name, int(value))
        if self.max_lora_rank and self.max_lora_rank > MAX_RANK:
            raise InputError(f"max_lora_rank must be at most {MAX_RANK}, not {self.max_lora_rank}.")
        if self.cached_adapters < self.max_loras:
            raise InputError(f"max_cpu_loras must be at least max_loras ({self.max_loras}).")
        share = self.gpu_memory_utilization
        if not isinstance(share, Real) or not 0 < float(share) <= 1:
            raise InputError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}.")

    @property
    def cached_adapters(self) -> int:
        return self.max_cpu_loras or max(32, 2 * self.max_loras)

    def step_tokens(self, on_cpu: bool) -> int:
        return self.max_num_batched_tokens or (512 if on_cpu else 4096)
