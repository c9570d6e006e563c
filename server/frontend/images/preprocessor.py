"""Applies a checkpoint's preprocessor config as transformers' `Qwen2VLImageProcessor` does."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from server.core.config import MAX_IMAGE_TOKENS, VisionConfig
from server.frontend import limits
from server.frontend.errors import ImageError, TextError

_Area = Annotated[int, Meta(gt=0)]
_Positive = Annotated[float, Meta(gt=0)]
_Channels = tuple[float, float, float]

_REMEDY = "Copy preprocessor_config.json from the base model into the checkpoint."


class _Size(Struct):
    """Bounds on an image's area. The first two keys are areas too, despite their names."""

    shortest_edge: _Area | None = None
    longest_edge: _Area | None = None
    min_pixels: _Area = 56 * 56
    max_pixels: _Area = 28 * 28 * 1280


class _Keys(Struct):
    do_resize: bool = True
    size: _Size = msgspec.field(default_factory=_Size)
    min_pixels: _Area | None = None
    max_pixels: _Area | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_normalize: bool = True
    image_mean: float | _Channels = (0.48145466, 0.4578275, 0.40821073)
    # msgspec 0.23 crashes in the garbage collector on a union of a bounded float and a tuple.
    image_std: float | _Channels = (0.26862954, 0.26130258, 0.27577711)


class Preprocessor(Struct, frozen=True, kw_only=True):
    token_pixels: int  # the side of the square that one token stands for
    resizes: bool
    min_pixels: int
    max_pixels: int
    resample: int  # one of Pillow's filters
    scale: _Channels
    offset: _Channels

    def target_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height to resize an image to. Both are whole numbers of tokens."""
        if max(width, height) > limits.IMAGE_ASPECT_RATIO * min(width, height):
            ratio = limits.IMAGE_ASPECT_RATIO
            raise ImageError(f"is {width} x {height}, past the limit of {ratio} to 1. Crop it")
        side, area = self.token_pixels, width * height
        columns, rows = round(width / side), round(height / side)
        if not self.resizes:
            if width % side or height % side:
                raise ImageError(f"needs sides that are multiples of {side}, as do_resize is off")
        elif columns * rows * side**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            columns, rows = (max(1, math.floor(edge / shrink / side)) for edge in (width, height))
        elif columns * rows * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            columns, rows = (math.ceil(edge * grow / side) for edge in (width, height))
        if columns * rows > MAX_IMAGE_TOKENS:
            raise ImageError(f"comes to more than the limit of {MAX_IMAGE_TOKENS:,} tokens")
        return columns * side, rows * side


def read_preprocessor(content: Mapping[str, Any], tower: VisionConfig) -> Preprocessor:
    if not content:  # transformers' defaults are those of an older model.
        raise TextError(f"This model takes no images, as it has no preprocessor config. {_REMEDY}")
    present = {key: value for key, value in content.items() if value is not None}
    problem = "This model takes no images, as its preprocessor config"
    try:
        keys = msgspec.convert(present, _Keys)
    except msgspec.ValidationError as error:
        raise TextError(f"{problem} is invalid: {error}. {_REMEDY}") from None
    for name in ("patch_size", "temporal_patch_size", "merge_size"):
        if present.get(name, expected := getattr(tower, name)) != expected:
            raise TextError(f"{problem} lacks the vision tower's {name} of {expected}. {_REMEDY}")
    max_pixels = keys.max_pixels or keys.size.longest_edge or keys.size.max_pixels
    mean = _per_channel(keys.image_mean if keys.do_normalize else 0.0)
    std = _per_channel(keys.image_std if keys.do_normalize else 1.0)
    if min(std) <= 0:
        raise TextError(f"{problem} has an image_std that is not positive. {_REMEDY}")
    factor = keys.rescale_factor if keys.do_rescale else 1.0
    return Preprocessor(
        token_pixels=tower.token_pixels,
        resizes=keys.do_resize,
        min_pixels=keys.min_pixels or keys.size.shortest_edge or keys.size.min_pixels,
        max_pixels=min(max_pixels, MAX_IMAGE_TOKENS * tower.token_pixels**2),
        resample=keys.resample,
        scale=(factor / std[0], factor / std[1], factor / std[2]),
        offset=(-mean[0] / std[0], -mean[1] / std[1], -mean[2] / std[2]),
    )


def _per_channel(value: float | _Channels) -> _Channels:
    return value if isinstance(value, tuple) else (value, value, value)
