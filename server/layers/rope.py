"""The frequencies of rotary position embeddings (RoPE), for each kind of scaling."""

import math

import torch
from torch import Tensor

from server.core.config import RopeConfig


def inverse_frequencies(rope: RopeConfig, rotary_dim: int) -> Tensor:
    """Compute in float32, as in training: a different rounding would show at long positions."""
    base = 1.0 / rope.theta ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)
    match rope.kind:
        case "default":
            return base
        case "linear":
            return base / rope.factor
        case "llama3":
            rotations = rope.original_max_positions * base / (2 * math.pi)
            unscaled = (rotations - rope.low_freq_factor) / (
                rope.high_freq_factor - rope.low_freq_factor
            )
        case "yarn":
            unscaled = 1 - _yarn_ramp(rope, rotary_dim)
    # High frequencies stay, low ones are divided by the factor, and those between are blended.
    return torch.lerp(base / rope.factor, base, unscaled.clamp(0, 1))


def _yarn_ramp(rope: RopeConfig, rotary_dim: int) -> Tensor:
    def correction_dim(rotations: float) -> float:
        wavelength = rope.original_max_positions / rotations
        return rotary_dim * math.log(wavelength / (2 * math.pi)) / (2 * math.log(rope.theta))

    low, high = correction_dim(rope.beta_fast), correction_dim(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rotary_dim - 1)
    return (torch.arange(rotary_dim // 2, dtype=torch.float32) - low) / ((high - low) or 0.001)
