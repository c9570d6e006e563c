"""Reads the config of ModelOpt, which may describe FP8 or NVFP4 weights."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from server.files import parse
from server.layers.quantization.method import QuantConfig, unsupported
from server.layers.quantization.packed import NVFP4_GROUP

_ALGORITHMS = {
    "FP8": QuantConfig("modelopt"),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantConfig("modelopt"),
    "FP8_PB_WO": QuantConfig("modelopt", ((128, 128),)),
    "NVFP4": QuantConfig("modelopt", layout="nvfp4"),
    "W4A16_NVFP4": QuantConfig("modelopt", layout="nvfp4"),
}


class _ModelOptConfig(Struct):
    quant_algo: str | None = None
    group_size: int | None = None


def read_config(method: str, content: dict[str, Any], path: Path) -> QuantConfig:
    keys = parse(content, _ModelOptConfig, path)
    if (config := _ALGORITHMS.get((keys.quant_algo or "").upper())) is None:
        raise unsupported(path, f"{method} {keys.quant_algo or 'and no quant_algo'}")
    if config.layout == "nvfp4" and keys.group_size not in (None, NVFP4_GROUP):
        raise unsupported(path, f"{method} NVFP4 in groups of {keys.group_size}")
    return config
