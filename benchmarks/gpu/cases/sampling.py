"""The sampler's kernels, beside the torch operators that `torch_native` samples with."""

from functools import partial

import torch

from benchmarks.gpu.workload import Benchmark, Sweep, Workload, randn
from server.core.device import HostArrays
from server.core.protocol import Sampling
from server.core.sampler import SamplingBatch
from server.platforms.cuda.kernels import sampling
from server.platforms.cuda.selector import TritonSelector
from server.platforms.device import DeviceOptions, open_device
from server.platforms.torch_ops.selector import TorchSelector

METHODS = {
    "greedy": Sampling(temperature=0),
    "temperature": Sampling(),
    "top-k and top-p": Sampling(temperature=0.6, top_k=20, top_p=0.95),  # Qwen3's defaults
    "top-p": Sampling(top_p=0.9),
}


def _call(selector_class, logits, method):
    device = open_device("cuda", DeviceOptions("torch_native"))
    rows, vocab_size = logits.shape
    selector, arrays = selector_class(device, vocab_size), HostArrays()
    selector.add_request(0, METHODS[method])
    uniforms = (1 - torch.rand(rows)).tolist()
    plan = selector.prepare(SamplingBatch([0] * rows, [1] * rows, uniforms, {}, {}), arrays)
    arrays.int32["input_ids"] = [0]  # a step's upload is never empty
    return partial(selector.select, logits, plan, device.upload(arrays), {})


def sample(rows, method, spread=5, vocab_size=151936):
    """Top-p keeps tens of tokens at a spread of 5, and most of the vocabulary at a spread of 1."""
    logits = (spread * randn(rows, vocab_size)).float()
    selectors = {"ours": TritonSelector, "torch": TorchSelector}
    calls = {name: _call(selector, logits, method) for name, selector in selectors.items()}
    return Workload(calls, logits.nbytes)


USUAL = [{"rows": rows, "method": method} for rows in (1, 256) for method in METHODS]
FLAT = [{"rows": rows, "method": "top-p", "spread": 1} for rows in (1, 256)]
LARGE = [{"rows": 32, "method": "top-k and top-p", "vocab_size": 248320}]
SMALL = {"rows": 2, "method": "top-p", "vocab_size": 300}
SWEEPS = [
    Sweep(sampling.TILES, "summarize", [{"groups": [8, 16, 32, 64], "warps": [4, 8]}], USUAL[1::4]),
    Sweep(sampling.TILES, "select", [{"groups": [32, 64, 128], "warps": [8, 16]}], USUAL + FLAT),
]
BENCHMARKS = [Benchmark("sampling", sample, USUAL + FLAT + LARGE, SMALL, SWEEPS)]
