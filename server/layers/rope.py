"""Rotary position embeddings: the frequency of each pair of dimensions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from server.core.config import RopeConfig


class Rope(NamedTuple):
    frequencies: Tensor
    scale: float  # of the cosines and sines

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


def inverse_frequencies(rope: RopeConfig, head_dim: int) -> Tensor:
    """In float32, as the models were trained: at long positions the rounding shows."""
    base = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    match rope.kind:
        case "default":
            return base
        case "linear":
            return base / rope.factor
        case "llama3":
            turns = rope.original_max_positions * base / (2 * math.pi)
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        case "yarn":
            kept = 1 - _yarn_ramp(rope, head_dim)
    # Fast dimensions keep their frequency, slow ones are stretched, and those between blend.
    return torch.lerp(base / rope.factor, base, kept.clamp(0, 1))


def _yarn_ramp(rope: RopeConfig, head_dim: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = rope.original_max_positions / times
        return head_dim * math.log(wavelength / (2 * math.pi)) / (2 * math.log(rope.theta))

    low, high = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return (torch.arange(head_dim // 2, dtype=torch.float32) - low) / ((high - low) or 0.001)
