"""Idefics3 and SmolVLM cut an image into square tiles and add one crop of the whole."""

import math
from typing import Any

import numpy as np
from PIL import Image

from jaxmm.inputs import image_settings
from jaxmm.inputs.image_settings import Setting
from jaxmm.inputs.prompt import ImageProcessor, ProcessedImage, content_key

_MAX_EDGE = 4096
_BOUNDARY = "<fake_token_around_image>"
_WHOLE_IMAGE = "<global-img>"


def _is_size(value: Any, *keys: str) -> bool:
    if not isinstance(value, dict):
        return False
    given = {key: edge for key, edge in value.items() if edge is not None}
    return set(given) == set(keys) and all(type(edge) is int and 0 < edge <= 8192 for edge in given.values())


_SETTINGS = {
    "do_image_splitting": image_settings.flag(True),
    "size": Setting(
        {"longest_edge": 1456},
        lambda value: _is_size(value, "longest_edge") or _is_size(value, "height", "width"),
        '{"longest_edge": pixels} or {"height": pixels, "width": pixels}, from 1 to 8192',
    ),
    "max_image_size": Setting(
        {"longest_edge": 364}, lambda value: _is_size(value, "longest_edge"), '{"longest_edge": pixels}'
    ),
    **image_settings.pillow_settings(Image.Resampling.LANCZOS, 0.5, 0.5),
    "image_seq_len": Setting(None, image_settings.is_positive, "a positive number"),
}


class Idefics3Images(ImageProcessor):
    """Gives the very pixels and tokens of transformers' Pillow processor."""

    placeholder = "<image>"

    def __init__(self, config: dict[str, Any], settings: dict[str, Any], overrides: dict[str, Any]) -> None:
        vision = config.get("vision_config") or {}
        self.feature_token = config.get("image_token_id", 128257)
        self._crop_size: int = vision.get("image_size", 224)
        patches_per_side = self._crop_size // vision.get("patch_size", 32)
        self._features_per_crop: int = patches_per_side**2 // config.get("scale_factor", 2) ** 2
        self._settings = image_settings.merge_settings(_SETTINGS, settings, overrides)
        self._pixel_table = image_settings.pixel_table(self._settings)
        if (edge := self._settings["max_image_size"]["longest_edge"]) != self._crop_size:
            problem = f"makes crops of {edge} pixels, but the tower takes {self._crop_size}"
            raise image_settings.refusal("max_image_size", problem, overrides)
        if (length := self._settings["image_seq_len"]) not in (None, self._features_per_crop):
            problem = f"is {length}, but the model makes {self._features_per_crop} features a crop"
            raise image_settings.refusal("image_seq_len", problem, overrides)

    def __call__(self, image: Image.Image) -> ProcessedImage:
        """Returns pixels of float32 [crops, 3, image_size, image_size]: tiles row by row, then the whole."""
        crops, rows, columns = self._crop(image)
        stored = np.stack([np.asarray(crop).transpose(2, 0, 1) for crop in crops])
        return ProcessedImage(
            image_settings.look_up(stored, self._pixel_table),
            # These decide the pixels, and are a quarter of their size.
            content_key(stored, self._pixel_table),
            len(crops) * self._features_per_crop,
            self._text(rows, columns),
        )

    def _crop(self, image: Image.Image) -> tuple[list[Image.Image], int, int]:
        """Returns the crops and the rows and columns of tiles, which are 0 if there is only the whole."""
        side, resample = self._crop_size, self._settings["resample"]
        # Each resize rounds to 8 bits, so the steps cannot be merged without changing pixels.
        if self._settings["do_resize"]:
            image = image.resize(_resized(image.width, image.height, self._settings["size"]), resample)
        rows = columns = 0
        if self._settings["do_image_splitting"]:
            columns, rows = _tile_grid(image.width, image.height, side)
            image = image.resize((columns * side, rows * side), resample)
            if rows == columns == 1:
                rows = columns = 0
        tiles = [
            image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
            for row in range(rows)
            for column in range(columns)
        ]
        return [*tiles, image.resize((side, side), resample)], rows, columns

    def _text(self, rows: int, columns: int) -> str:
        features = self.placeholder * self._features_per_crop
        lines = [
            "".join(f"{_BOUNDARY}<row_{row + 1}_col_{column + 1}>{features}" for column in range(columns))
            for row in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return f"{tiles}{_BOUNDARY}{_WHOLE_IMAGE}{features}{_BOUNDARY}"


def _with_long_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    """Scale (width, height). The order of the float operations decides the last pixel."""
    aspect_ratio = width / height
    return (edge, int(edge / aspect_ratio)) if width >= height else (int(edge * aspect_ratio), edge)


def _resized(width: int, height: int, size: dict[str, int]) -> tuple[int, int]:
    edge = size.get("longest_edge")
    if not edge:
        return size["width"], size["height"]
    is_wide = width >= height
    short = min(_with_long_edge(width, height, edge))
    short = max(short + short % 2, 1)
    width, height = (edge, short) if is_wide else (short, edge)
    if max(width, height) > _MAX_EDGE:
        width, height = _with_long_edge(width, height, _MAX_EDGE)
    return max(width, 1), max(height, 1)


def _tile_grid(width: int, height: int, side: int) -> tuple[int, int]:
    """The (columns, rows) of tiles that cover an image scaled up to a whole number of them."""
    width, height = _with_long_edge(width, height, math.ceil(max(width, height) / side) * side)
    return max(math.ceil(width / side), 1), max(math.ceil(height / side), 1)
