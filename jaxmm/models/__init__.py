"""The model families, by `model_type`."""

from typing import Any

from jaxmm.models import gemma2, idefics3, llama, minicpm3, molmo, qwen2, qwen2_5_vl, qwen2_vl
from jaxmm.models.config_section import Settings
from jaxmm.models.family import Family

FAMILIES = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "gemma2": gemma2.FAMILY,
    "minicpm3": minicpm3.FAMILY,
    "idefics3": idefics3.FAMILY,
    "smolvlm": idefics3.FAMILY,
    "molmo": molmo.FAMILY,
    "qwen2_vl": qwen2_vl.FAMILY,
    "qwen2_5_vl": qwen2_5_vl.FAMILY,
}


def family_of(config: dict[str, Any]) -> Family:
    return FAMILIES[Settings(config).choice("model_type", None, FAMILIES)]
