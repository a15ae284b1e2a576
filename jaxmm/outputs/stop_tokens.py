"""The tokens that end an answer: a model's, and those that an adapter adds."""

from pathlib import Path
from typing import Any

from jaxmm.checkpoints import Checkpoint, files
from jaxmm.errors import CheckpointError


def model_stops(checkpoint: Checkpoint, tokenizer_eos: int | None) -> frozenset[int]:
    config = checkpoint.config
    for settings in (checkpoint.generation_config, config, config.get("text_config") or {}):
        if (given := settings.get("eos_token_id")) is not None:
            return _token_ids(given)
    return _token_ids(tokenizer_eos)


def adapter_stops(folder: Path, *, tokenizer_eos: int | None, base_eos: int | None) -> frozenset[int]:
    generation = folder / files.GENERATION_CONFIG
    stops = _token_ids(files.read_json(generation).get("eos_token_id") if generation.is_file() else None)
    # An adapter whose tokenizer has another end token was trained to stop there.
    return stops if tokenizer_eos == base_eos else stops | _token_ids(tokenizer_eos)


def _token_ids(given: Any) -> frozenset[int]:
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {given!r}.")
    return frozenset(token for token in ids if token >= 0)
