"""The CPU's `Sampler`, which uses NumPy for the two operations that are slow in torch."""

from math import isfinite

import numpy as np
import torch
from torch import Tensor

from server.platforms.torch_ops.sampler import MASKED, TorchSampler

# For each value of a mask's byte, what to add to its eight logits.
_ADDENDS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, MASKED).astype(np.float32)


class CpuSampler(TorchSampler):
    def argmax(self, logits: Tensor) -> Tensor:
        """Search with NumPy, which is vectorized. torch's search takes 8 times as long."""
        values = logits.numpy()
        tokens = values.argmax(1).astype("int32")
        for number, (row, token) in enumerate(zip(values, tokens, strict=True)):
            if not (isfinite(row[token]) and isfinite(row[row.argmin()])):  # both find a NaN
                tokens[number] = -1
        return torch.from_numpy(tokens)

    def _apply_masks(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """Mask one row at a time, so that the work stays in the cache."""
        values = logits.numpy()
        for row, mask in zip(rows.tolist(), bits.numpy(), strict=True):
            values[row] += _ADDENDS.take(mask, 0).ravel()[: values.shape[1]]
