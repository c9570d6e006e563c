"""Selects a checkpoint's quantization method. Only the method that is in use gets imported."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from server.layers.parameters import Parameter
from server.layers.quantization.method import QuantConfig, QuantMethod, unsupported

MODULES = {  # the module whose `read_config` reads each `quant_method`
    "awq": "int4",
    "gptq": "int4",
    "compressed-tensors": "compressed_tensors",
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "modelopt": "modelopt",
}
_METHODS = {  # the module and the class that handle each layout
    **dict.fromkeys(("awq", "gptq", "w4a16"), ("int4", "Int4Method")),
    "fp8": ("fp8", "Fp8Method"),
    "int8": ("int8", "Int8Method"),
    "nvfp4": ("nvfp4", "Nvfp4Method"),
}


def read_quantization(content: dict[str, Any] | None, path: Path) -> QuantConfig | None:
    """Parse a model's `quantization_config`. Return None if the model is not quantized."""
    if not content:
        return None
    method = content.get("quant_method", "bitsandbytes" if "load_in_8bit" in content else None)
    if method is None and "quant_algo" in content:
        method = "modelopt"
    if not isinstance(method, str) or (method := method.lower()) not in MODULES:
        raise unsupported(path, str(method or "an unnamed method"))
    config: QuantConfig = _load(MODULES[method]).read_config(method, content, path)
    return config


def quant_method(config: QuantConfig | None, layout: Sequence[Parameter] = ()) -> QuantMethod:
    """Create the method for `config`. `layout` is needed only to build a model."""
    if config is None:
        return QuantMethod()
    module, name = _METHODS[config.layout]
    method: type[QuantMethod] = getattr(_load(module), name)
    return method(config, layout)


def _load(module: str) -> Any:
    return import_module(f"{__package__}.{module}")
