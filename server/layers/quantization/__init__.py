"""Quantization methods: what each one stores, how that is sharded, and how it is multiplied."""

from server.layers.quantization.method import QuantConfig, unsupported_type
from server.layers.quantization.registry import MODULES, quant_method, read_quantization

__all__ = ["MODULES", "QuantConfig", "quant_method", "read_quantization", "unsupported_type"]
