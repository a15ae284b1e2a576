"""Recognises quantised models, and says what to run instead."""

import re
from pathlib import Path
from typing import Any

_SUFFIX = re.compile(r"([-_.](unsloth|bnb|awq|gptq|mlx|nf4|fp8|int[48]|[48]-?bit))+$", re.IGNORECASE)
_HUB_CACHE_ENTRY = re.compile(r"models--(.+?)--([^/]+)/snapshots/[^/]+$")


def quantisation_key(config: dict[str, Any]) -> str | None:
    """The setting of config.json that marks the model as quantised, if there is one."""
    for section in (config, config.get("text_config")):
        for key in ("quantization_config", "quantization"):  # MLX writes the second.
            if isinstance(section, dict) and section.get(key):
                return key
    return None


def unquantised_name(name: str) -> str | None:
    """The likely original of a model whose name says that it is quantised, as "owner/x-bnb-4bit" does."""
    original, found = _SUFFIX.subn("", name)
    return original if found else None


def advice(folder: Path, config: dict[str, Any]) -> str:
    """The calls that work in place of one on the quantised model in `folder`."""
    cached = _HUB_CACHE_ENTRY.search(folder.as_posix())
    made_from = str(config.get("_name_or_path") or "")
    original = unquantised_name("/".join(cached.groups()) if cached else made_from) or "ORIGINAL_MODEL"
    return (
        f"Give the model that it was made from, as in Engine({original!r}). An adapter trained on the "
        f"quantised copy runs on it too: Engine({original!r}, adapters={{'name': ADAPTER}})."
    )
