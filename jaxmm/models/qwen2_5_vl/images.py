"""Qwen2-VL's patches, reordered so that each window's lie together."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image

from jaxmm.inputs.prompt import ProcessedImage
from jaxmm.models.config_section import Settings
from jaxmm.models.qwen2_vl.images import Qwen2VLImages


def window_side(vision: Settings) -> int:
    """In patches. A window holds whole features."""
    patch, merge = vision.size("patch_size", 14), vision.size("spatial_merge_size", 2)
    if not (features := vision.size("window_size", 112) // (patch * merge)):
        raise vision.error("window_size", f"it must be at least {patch * merge}")
    return features * merge


class Qwen25VLImages(Qwen2VLImages):
    def __init__(self, config: dict[str, Any], settings: dict[str, Any], overrides: dict[str, Any]) -> None:
        super().__init__(config, settings, overrides)
        self._window_side = window_side(Settings(config).section("vision_config"))

    def __call__(self, image: Image.Image) -> ProcessedImage:
        """The layout is each patch's (row, column, window)."""
        plain = super().__call__(image)
        assert plain.layout is not None
        rows, columns = plain.layout.T // self._window_side
        windows = rows * (columns.max() + 1) + columns
        order = np.argsort(windows, kind="stable")
        return dataclasses.replace(
            plain,
            pixels=plain.pixels[order],
            layout=np.column_stack([plain.layout, windows])[order],
            feature_order=np.argsort(order[:: self._merge**2]),
        )
