"""Reading a PEFT folder into the canonical form, with every tensor accounted for."""

import logging
import re
from pathlib import Path

import numpy as np

from jaxmm.adapters.adapter import Adapter, LowRank, Target
from jaxmm.adapters.peft_config import PeftConfig
from jaxmm.checkpoints import Checkpoint, Tensors, open_safetensors, read_json
from jaxmm.errors import AdapterError
from jaxmm.models import check_checkpoint, family_of
from jaxmm.models.family import Model, linears

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
# A raw state dictionary keeps the adapter's name in its keys.
LORA_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<matrix>[AB])(?:\.default)?\.weight")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file()


def base_of(folder: Path) -> tuple[str | None, str | None]:
    """The model that an adapter says it was trained on, and its revision."""
    settings = read_json(folder / CONFIG_FILE)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    return str(name) if name else None, str(revision) if revision else None


class PeftReader:
    """Reads adapters for one base model."""

    def __init__(self, checkpoint: Checkpoint, model: Model) -> None:
        self._base = checkpoint.tensors
        self._base_names = check_checkpoint(checkpoint)
        self._family = family_of(checkpoint.config)
        self._targets: dict[str, Target] = {
            name: (path, part)
            for path in linears(model)
            for part, name in enumerate(self._family.source_modules(path))
        }

    def read(self, folder: Path) -> Adapter:
        if not is_adapter(folder):
            raise AdapterError(f"there is no {CONFIG_FILE} in {folder}.")
        config = PeftConfig(read_json(folder / CONFIG_FILE))
        if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
            raise AdapterError("adapter_model.bin is not supported; save it with safe_serialization=True.")
        tensors = open_safetensors([folder / WEIGHTS_FILE])
        keys: dict[str, dict[str, str]] = {}
        for key in sorted(tensors.shapes):
            if not (match := LORA_KEY.fullmatch(key.removeprefix(PREFIX))):
                self._check_is_base_copy(key, tensors)
            elif keys.setdefault(match["module"], {}).setdefault(match["matrix"], key) != key:
                raise AdapterError(f"{key} is stored twice, under different spellings.")
        updates: dict[Target, LowRank] = {}
        for module, pair in keys.items():
            target, update = self._read_module(module, pair, tensors, config)
            if updates.setdefault(target, update) is not update:
                raise AdapterError(f"{module} is stored twice, under different spellings.")
        if not updates:
            raise AdapterError(f"{WEIGHTS_FILE} holds no LoRA weights.")
        if not any(update.b.any() for update in updates.values()):
            logger.warning(
                "The adapter in %s changes nothing: every lora_B is zero, as before training.", folder
            )
        return Adapter(updates)

    def _read_module(
        self, module: str, keys: dict[str, str], tensors: Tensors, config: PeftConfig
    ) -> tuple[Target, LowRank]:
        name, some_key = self._family.respell(module), min(keys.values())
        if name not in self._targets:
            raise AdapterError(
                f"{some_key} fits no linear layer of this model. Is it for another base model?"
            )
        if len(keys) != 2:
            raise AdapterError(f"{some_key} has no lora_{'B' if 'A' in keys else 'A'} to go with it.")
        out_features, *in_shape = self._base.shapes[self._base_names[f"{name}.weight"]]
        if len(in_shape) != 1:
            raise AdapterError(f"{some_key} is LoRA on a convolution, which jaxmm does not implement.")
        a, b = (tensors.read(keys[matrix]).astype(np.float32) for matrix in "AB")
        if a.shape[1:] != tuple(in_shape) or b.shape != (out_features, len(a)):
            raise AdapterError(
                f"{module} has lora_A {a.shape} and lora_B {b.shape}, but this model's layer maps "
                f"{in_shape[0]} to {out_features} features. Is it for another base model?"
            )
        if not 0 < len(a) == config.rank(module):
            raise AdapterError(
                f"{module} has rank {len(a)}, but {CONFIG_FILE} gives it r={config.rank(module)}."
            )
        update = LowRank(a, b * np.float32(config.scale(module)))
        if not all(np.isfinite(matrix).all() for matrix in update):
            raise AdapterError(f"{module} holds NaN or infinite weights.")
        return self._targets[name], update

    def _check_is_base_copy(self, key: str, tensors: Tensors) -> None:
        """PEFT saves the base's head and embedding beside LoRA on the head, whether they changed or not."""
        if ".lora_embedding_" in key:
            raise AdapterError(f"{key} is LoRA on an embedding, which jaxmm does not implement.")
        name = self._base_names.get(
            self._family.respell(key.removeprefix(PREFIX).replace(".base_layer.", "."))
        )
        if name is None:
            raise AdapterError(f"{key} fits nowhere in this model.")
        if not np.array_equal(tensors.read(key).astype(np.float32), self._base.read(name).astype(np.float32)):
            raise AdapterError(f"{key} replaces the base model's {name}, which jaxmm does not implement.")
