"""Finding and reading models: Hub ids, Hugging Face folders and converted folders."""

from jaxmm.checkpoints.checkpoint import Checkpoint, open_checkpoint
from jaxmm.checkpoints.files import read_json
from jaxmm.checkpoints.hub import locate
from jaxmm.checkpoints.safetensors_files import open_safetensors
from jaxmm.checkpoints.tensors import Tensors

__all__ = ["Checkpoint", "Tensors", "locate", "open_checkpoint", "open_safetensors", "read_json"]
