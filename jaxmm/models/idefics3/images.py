"""Idefics3 and SmolVLM cut an image into square tiles and add one crop of the whole."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from jaxmm.errors import CheckpointError, InputError
from jaxmm.inputs.prompt import ProcessedImage

_MAX_EDGE = 4096
_BOUNDARY = "<fake_token_around_image>"
_WHOLE_IMAGE = "<global-img>"


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and not _is_flag(value) and 0 < value < math.inf


def _is_size(value: Any, *keys: str) -> bool:
    if not isinstance(value, dict):
        return False
    given = {key: edge for key, edge in value.items() if edge is not None}
    return set(given) == set(keys) and all(type(edge) is int and 0 < edge <= 8192 for edge in given.values())


def _is_per_channel(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == 3 and all(map(is_valid, value))
    return is_valid(value)


# Each setting's default in transformers, a test of its value, and that test in words.
_SETTINGS: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "do_resize": (True, _is_flag, "true or false"),
    "do_image_splitting": (True, _is_flag, "true or false"),
    "do_rescale": (True, _is_flag, "true or false"),
    "do_normalize": (True, _is_flag, "true or false"),
    "size": (
        {"longest_edge": 1456},
        lambda value: _is_size(value, "longest_edge") or _is_size(value, "height", "width"),
        '{"longest_edge": pixels} or {"height": pixels, "width": pixels}, from 1 to 8192',
    ),
    "max_image_size": (
        {"longest_edge": 364},
        lambda value: _is_size(value, "longest_edge"),
        '{"longest_edge": pixels}',
    ),
    "resample": (1, lambda value: value in list(Image.Resampling), "a Pillow filter, 0 to 5"),
    "rescale_factor": (1 / 255, _is_positive, "a positive number"),
    "image_mean": (
        0.5,
        lambda value: _is_per_channel(value, lambda x: isinstance(x, int | float) and math.isfinite(x)),
        "one number or three",
    ),
    "image_std": (0.5, lambda value: _is_per_channel(value, _is_positive), "one positive number or three"),
    "image_seq_len": (None, _is_positive, "a positive number"),
}
# These change neither pixels nor tokens: images arrive as RGB, and all crops have one size.
_IGNORED = {
    *("do_convert_rgb", "do_pad", "default_to_square", "return_row_col_info", "return_tensors"),
    *("data_format", "input_data_format", "device", "disable_grouping"),
    *("image_processor_type", "processor_class", "auto_map", "transformers_version"),
    *("video_sampling", "video_processor"),
}


class Idefics3Images:
    """An ImageProcessor that gives the very pixels and tokens of transformers' Pillow processor.

    Args:
        config: The model's config.json.
        settings: What its processor files say.
        overrides: The user's `mm_processor_kwargs`.
    """

    placeholder = "<image>"

    def __init__(self, config: dict[str, Any], settings: dict[str, Any], overrides: dict[str, Any]) -> None:
        vision = config.get("vision_config") or {}
        self.feature_token_id: int = config.get("image_token_id", 128257)
        self._crop_size: int = vision.get("image_size", 224)
        patches_per_side = self._crop_size // vision.get("patch_size", 32)
        self._features_per_crop: int = patches_per_side**2 // config.get("scale_factor", 2) ** 2
        self._settings = self._merge_settings(settings, overrides)
        self._pixel_table = _pixel_table(self._settings)

    def __call__(self, image: Image.Image) -> ProcessedImage:
        """Returns pixels of float32 [crops, 3, image_size, image_size]: tiles row by row, then the whole."""
        crops, rows, columns = self._crop(image)
        stored = np.stack([np.asarray(crop).transpose(2, 0, 1) for crop in crops])
        pixels = np.empty(stored.shape, np.float32)
        for channel, table in enumerate(self._pixel_table):
            pixels[:, channel] = table[stored[:, channel]]
        # The bytes and the table decide the pixels, and are a quarter of their size.
        key = hashlib.sha256(repr(stored.shape).encode() + self._pixel_table.tobytes() + stored.tobytes())
        num_features = len(crops) * self._features_per_crop
        return ProcessedImage(pixels, key.digest(), num_features, self._text(rows, columns))

    def _merge_settings(self, settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        def refuse(name: str, problem: str) -> Exception:
            if name in overrides:
                return InputError(f"mm_processor_kwargs: {name} {problem}.")
            return CheckpointError(f"The image processor's setting {name} {problem}.")

        merged = {name: default for name, (default, _, _) in _SETTINGS.items()}
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in (given | overrides).items():
            if name in _SETTINGS:
                _, is_valid, wording = _SETTINGS[name]
                if not is_valid(value):
                    raise refuse(name, f"must be {wording}, not {value!r}")
                merged[name] = value
            elif name not in _IGNORED:
                raise refuse(name, f"is not known for this model, which takes {', '.join(_SETTINGS)}")

        if (edge := merged["max_image_size"]["longest_edge"]) != self._crop_size:
            raise refuse(
                "max_image_size", f"makes crops of {edge} pixels, but the tower takes {self._crop_size}"
            )
        if (length := merged["image_seq_len"]) not in (None, self._features_per_crop):
            raise refuse(
                "image_seq_len", f"is {length}, but the model makes {self._features_per_crop} features a crop"
            )
        return merged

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


def _pixel_table(settings: dict[str, Any]) -> np.ndarray:
    """Float32 [3, 256]: what each byte of each channel becomes, rounded at the same steps as transformers."""
    factor = settings["rescale_factor"] if settings["do_rescale"] else 1
    table = np.tile((np.arange(256, dtype=np.float64) * factor).astype(np.float32), (3, 1))
    if not settings["do_normalize"]:
        return table
    mean, std = (np.array(settings[name], np.float32).reshape(-1, 1) for name in ("image_mean", "image_std"))
    return (table - mean) / std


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
