"""The frequencies of rotary position embeddings (RoPE), for each kind of scaling."""

import math
from array import array
from itertools import repeat

from server.core.config import RopeConfig


def inverse_frequencies(rope: RopeConfig, rotary_dim: int) -> "array[float]":
    return array("f", [_frequency(rope, rotary_dim, pair) for pair in range(rotary_dim // 2)])


def position_axes(rope: RopeConfig, rotary_dim: int) -> "array[int]":
    """Return the axis that each pair follows: 0 for time, 1 for the row and 2 for the column.

    The axes take turns, and time also gets the turns of an axis whose section is used up.
    """
    turns = map(divmod, range(rotary_dim // 2), repeat(3))
    return array("i", [axis if turn < rope.sections[axis] else 0 for turn, axis in turns])


def _frequency(rope: RopeConfig, rotary_dim: int, pair: int) -> float:
    # Round each step to float32, as in training: another rounding would show at long positions.
    base = _to_float32(1 / _to_float32(rope.theta ** _to_float32(2 * pair / rotary_dim)))
    match rope.kind:
        case "default":
            return base
        case "linear":
            return base / rope.factor
        case "llama3":
            rotations = rope.original_max_positions * base / (2 * math.pi)
            unscaled = (rotations - rope.low_freq_factor) / (
                rope.high_freq_factor - rope.low_freq_factor or 1e-9
            )
        case "yarn":
            unscaled = 1 - _yarn_ramp(rope, rotary_dim, pair)
    # High frequencies stay, low ones are divided by the factor, and those between are blended.
    unscaled = min(max(unscaled, 0), 1)
    return unscaled * base + (1 - unscaled) * base / rope.factor


def _yarn_ramp(rope: RopeConfig, rotary_dim: int, pair: int) -> float:
    def correction_dim(rotations: float) -> float:
        wavelength = rope.original_max_positions / rotations
        return rotary_dim * math.log(wavelength / (2 * math.pi)) / (2 * math.log(rope.theta))

    low, high = correction_dim(rope.beta_fast), correction_dim(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rotary_dim - 1)
    return (pair - low) / ((high - low) or 0.001)


def _to_float32(value: float) -> float:
    return array("f", [value])[0]
