"""The model families, and filling one from a checkpoint with every tensor accounted for."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmm.checkpoints import Checkpoint
from jaxmm.errors import CheckpointError
from jaxmm.layers.linear import Linear
from jaxmm.models import idefics3, llama
from jaxmm.models.family import Family, Model, modules
from jaxmm.models.settings import Settings

FAMILIES = {"llama": llama.FAMILY, "idefics3": idefics3.FAMILY, "smolvlm": idefics3.FAMILY}

# Old checkpoints store this buffer, which transformers recomputes from the config.
IGNORED_TENSORS = (".rotary_emb.inv_freq",)

Shapes = dict[str, tuple[int, ...]]


def family_of(config: dict[str, Any]) -> Family:
    settings = Settings(config)
    return FAMILIES[settings.choice("model_type", None, FAMILIES)]


def _parameters(family: Family, model: Model) -> Iterator[tuple[nnx.Param, Shapes]]:
    """Each parameter, with the checkpoint tensors that are joined along their first axis to fill it."""
    for path, module in modules(model).items():
        for kind, parameter in vars(module).items():
            if isinstance(parameter, nnx.Param):
                rows, *rest = parameter.shape
                parts = module.parts if isinstance(module, Linear) else (rows,)
                sources = zip(family.source_modules(path), parts, strict=True)
                yield parameter, {f"{name}.{kind}": (part, *rest) for name, part in sources}


def _tied_names(family: Family, model: Model) -> tuple[str, ...]:
    paths = ("decoder.embedding", "decoder.head") if model.tied_head else ()
    return tuple(f"{family.source_modules(path)[0]}.weight" for path in paths)


def _listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + (f" and {len(others)} more" if others else "")


def check_checkpoint(checkpoint: Checkpoint) -> dict[str, str]:
    """Check names and shapes against the config. Returns each expected tensor's name as it is stored."""
    family = family_of(checkpoint.config)
    model = family.build(checkpoint.config)
    expected = {name: shape for _, shapes in _parameters(family, model) for name, shape in shapes.items()}
    stored: dict[str, str] = {}
    for name in checkpoint.tensors.shapes:
        if not name.endswith(IGNORED_TENSORS) and stored.setdefault(family.respell(name), name) != name:
            raise CheckpointError(f"{checkpoint.folder} holds {name} twice, under different spellings.")
    # Either of a tied pair stands for the other. Where both are stored, transformers too uses both.
    tied = _tied_names(family, model)
    for name, twin in zip(tied, reversed(tied), strict=True):
        if twin in stored:
            stored.setdefault(name, stored[twin])
    if missing := expected.keys() - stored.keys():
        raise CheckpointError(f"{checkpoint.folder} lacks the tensor {_listed(missing)}.")
    if left_over := [stored[name] for name in stored.keys() - expected.keys()]:
        raise CheckpointError(
            f"{checkpoint.folder} holds {_listed(left_over)}, for which its config.json has no place."
        )
    for name, shape in expected.items():
        if (found := tuple(checkpoint.tensors.shapes[stored[name]])) != shape:
            raise CheckpointError(
                f"{stored[name]} in {checkpoint.folder} has shape {found}, but config.json implies {shape}."
            )
    return stored


def load_weights(model: Model, checkpoint: Checkpoint, dtype: np.dtype) -> None:
    """Put an abstract model's weights on the device, one fused tensor at a time."""
    stored = check_checkpoint(checkpoint)
    loaded: dict[tuple[str, ...], jax.Array] = {}  # so that tied weights share one buffer
    for parameter, shapes in _parameters(family_of(checkpoint.config), model):
        names = tuple(stored[name] for name in shapes)
        if names not in loaded:
            parts = [checkpoint.tensors.read(name) for name in names]
            loaded[names] = jax.device_put(np.concatenate(parts, dtype=dtype, casting="unsafe"))
        parameter.set_value(loaded[names])
