"""adapter_config.json: every setting is implemented, known to be harmless, or refused by name."""

import math
import re
from typing import Any

from jaxmm.errors import AdapterError

IMPLEMENTED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}

HARMLESS = {
    # Bookkeeping and training.
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "peft_version",
    "revision",
    "runtime_config",
    "task_type",
    # These decide which tensors exist, and the tensors are what we read.
    "exclude_modules",
    "layers_pattern",
    "layers_to_transform",
    "target_modules",
    # PEFT overrides this on linear layers.
    "fan_in_fan_out",
    # These only tune a setting that is checked by itself.
    "eva_config",
    "qalora_group_size",
}

# Settings with more harmless values than "unset". The other initialisations rewrite the base weights.
HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "orthogonal", "eva", "mica", "nora"),
}


class PeftConfig:
    def __init__(self, settings: dict[str, Any]) -> None:
        if settings.get("peft_type") != "LORA":
            raise AdapterError(f"peft_type is {settings.get('peft_type')!r}; jaxmm runs only 'LORA'.")
        for name, value in settings.items():
            unset = value is None or value is False or value in ([], {})
            if not (unset or name in IMPLEMENTED | HARMLESS or value in HARMLESS_VALUES.get(name, ())):
                raise AdapterError(
                    f"adapter_config.json sets {name}={value!r}, which jaxmm does not implement."
                )
        self._ranks = _patterns(settings, "rank_pattern", "r")
        self._alphas = _patterns(settings, "alpha_pattern", "lora_alpha")
        self._rank_stabilised = settings.get("use_rslora") or False
        if not isinstance(self._rank_stabilised, bool):
            raise AdapterError(f"use_rslora must be true or false, not {self._rank_stabilised!r}.")

    def rank(self, module: str) -> float:
        """`module` is spelled as the adapter spells it, since its patterns were written for that."""
        return _first_match(self._ranks, module)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _first_match(self._alphas, module) / (math.sqrt(rank) if self._rank_stabilised else rank)


Patterns = list[tuple[re.Pattern[str], float]]


def _patterns(settings: dict[str, Any], name: str, default_name: str) -> Patterns:
    """The patterns in file order, then one that matches anything and gives the default."""
    table = settings.get(name) or {}
    if not isinstance(table, dict):
        raise AdapterError(f"{name} must map module patterns to numbers, not be {table!r}.")
    entries = [(f"{name}[{key!r}]", key, value) for key, value in table.items()]
    patterns = []
    for label, pattern, value in [*entries, (default_name, ".*", settings.get(default_name, 8))]:
        if type(value) not in (int, float) or not math.isfinite(value):
            raise AdapterError(f"{label} must be a number, not {value!r}.")
        try:
            patterns.append((re.compile(rf"(?:.*\.)?(?:{pattern})"), value))
        except re.error as error:
            raise AdapterError(f"{label} is not a regular expression: {error}.") from None
    return patterns


def _first_match(patterns: Patterns, module: str) -> float:
    return next(value for pattern, value in patterns if pattern.fullmatch(module))
