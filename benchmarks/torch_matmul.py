"""Times torch's float32 matmul at the shapes of a prefill, for `benchmarks.decode`."""

import json
import time

import torch

from benchmarks.quantized import read_header


class TorchMatmul:
    """Multiplies a prompt's rows by a matrix of each shape in the model's layers.

    Matrices of one shape share their memory, and nothing else of a forward pass is run. Both
    simplifications favour torch.
    """

    def __init__(self, folder, tokens, threads):
        torch.set_num_threads(threads)
        config = json.loads((folder / "config.json").read_text())
        config = config.get("text_config", config)
        share = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
        self._shapes = [
            (max(1, round(tokens * share)) if ".experts." in name else tokens, *tensor["shape"])
            for file in folder.glob("*.safetensors")
            for name, tensor in read_header(file).items()
            if ".layers." in name and len(tensor["shape"]) == 2
        ]
        self.operations = sum(2 * rows * outputs * inputs for rows, outputs, inputs in self._shapes)
        self._operands = {
            (m, n, k): (torch.rand(m, k), torch.rand(n, k).T, torch.zeros(m, n))
            for m, n, k in set(self._shapes)
        }
        self._multiply(self._operands)  # starts torch's threads

    def milliseconds(self):
        began = time.perf_counter()
        self._multiply(self._shapes)
        return 1e3 * (time.perf_counter() - began)

    def _multiply(self, shapes):
        for shape in shapes:
            inputs, weight, outputs = self._operands[shape]
            torch.mm(inputs, weight, out=outputs)
