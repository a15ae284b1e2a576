"""What the rest of the engine sees of a request: token ids, and where each image's features go."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from PIL import Image


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """One image as the tower takes it.

    Attributes:
        pixels: [crops, ...], laid out as the model's family wants them.
        key: A hash of the pixels, their shape and whatever else decides the features.
        num_features: How many feature rows the tower and the connector make of it.
        text: What the image's placeholder expands to. It holds `num_features` feature tokens.
    """

    pixels: np.ndarray
    key: bytes
    num_features: int
    text: str


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """An image in a prompt. `token_indices` [num_features] is each feature row's prompt index, ascending."""

    image: ProcessedImage
    token_indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Prompt:
    """`positions` is int32 [3, tokens] for rotation on three axes, or None if tokens just count from 0."""

    token_ids: list[int]
    images: list[ImageSpan] = field(default_factory=list)
    positions: np.ndarray | None = None


class ImageProcessor(Protocol):
    """A family's image preprocessing. It is called from several threads at once."""

    placeholder: str
    feature_token_id: int

    def __call__(self, image: Image.Image) -> ProcessedImage:
        """Process an RGB image."""
