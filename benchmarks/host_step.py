"""Measures the host's time in a decode step, apart from the model.

    python -m benchmarks.host_step [CASE ...] [--steps N]

The time is the CPU time of one step of rank 0's `Stepper`, without the time in the model's graph.
It has two parts:

- Bookkeeping is scheduling, preparing the batch, recording the tokens and sending messages.
- Tensor operations run from the upload to the read back. The CPU also does their arithmetic here,
  whereas a GPU's host only launches them, so for a GPU that figure is only a guide.
"""

import argparse
import gc
import os
import random
import select
import socket
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from server.platforms import cpu

os.environ.update(cpu.PLATFORM.environment)  # as in a rank, and before torch is imported

import torch
from transformers.utils import logging

from benchmarks.checkpoints import model_folder
from benchmarks.harness import machine, print_table
from launcher.ipc.channel import Channel
from launcher.worker.stepper import Stepper
from server.core.kernels import Graph
from tests.support import engine
from tests.support.buffers import to_buffers
from tests.support.devices import TorchDevice
from tests.support.models import save_model, tiny_model

QWEN_VOCAB = 151936
PENALTIES = {"repetition_penalty": 1.05, "presence_penalty": 0.5, "frequency_penalty": 0.1}
TOP_P = {"temperature": 0.7, "top_p": 0.9}
QWEN3 = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}


class Case(NamedTuple):
    prompts: list[int]
    sampling: dict
    vocab: int | None = None  # of a model that takes no time; None runs SmolLM2
    as_gpu: bool = False  # sample with torch, run ahead, and send each batch to a second rank


CASES = {
    "gpu-256": Case([32768, *range(257, 512)], TOP_P | PENALTIES, 32, as_gpu=True),
    "greedy-1": Case([32], {}),
    "greedy-8": Case([32] * 8, {}),
    "top-p-1": Case([512], TOP_P, QWEN_VOCAB),
    "top-k-1": Case([512], QWEN3, QWEN_VOCAB),
    "penalties-8": Case([512] * 8, QWEN3 | PENALTIES, QWEN_VOCAB),
}


class NullModel:
    """A model that takes no time. Its logits follow Zipf's law, as a real model's roughly do."""

    lora = outputs = None

    def __init__(self, vocab, uses_torch):
        self._uses_torch = uses_torch
        ranks = torch.randperm(vocab, generator=torch.Generator().manual_seed(0)) + 1
        self._logits = -1.5 * ranks.log()

    def __call__(self, batch, caches):
        return self._for_device(torch.empty(len(batch.input_ids), 1))

    def logits(self, hidden, slots):
        return self.replay(len(hidden))

    def replay(self, rows):
        return self._for_device(self._logits.repeat(rows, 1))

    def _for_device(self, tensor):
        return tensor if self._uses_torch else to_buffers(tensor)


def load(case, device, config):
    if case.vocab is None:
        return engine.load(engine.plan_for(model_folder("smollm2")), on=device, **config)
    with tempfile.TemporaryDirectory() as folder:
        shape = {"vocab_size": case.vocab, "max_position_embeddings": 40960}
        plan = engine.plan_for(save_model(tiny_model(**shape), Path(folder)))
        loaded = engine.allocate(plan, on=device, **config)
    # Capture nothing: torch's attention over 256 long rows would take tens of gigabytes.
    loaded.runner.model = null = NullModel(case.vocab, case.as_gpu)
    graphs = loaded.runner.graphs
    graphs.captured = dict.fromkeys(graphs.sizes, Graph(null.replay, frozenset()))
    return loaded


class Rank:
    """A stepper whose requests all decode, with real sockets to its front and its follower."""

    def __init__(self, case, steps):
        rows, self._in_model = len(case.prompts), 0.0
        steps += 100  # the first requests decode while the others' prompts run
        config = {
            "max_running_requests": rows,
            "cuda_graph_max_bs": rows,
            "chunked_prefill_size": 4096,
            "max_total_tokens": sum(case.prompts) + rows * (steps + 16),
        }
        device = TorchDevice(graphs=True) if case.as_gpu else engine.cpu()
        device.is_asynchronous = case.as_gpu
        device.upload, device.read_back = (
            self._marked(device.upload),
            self._marked(device.read_back),
        )
        self._marks = [0.0]  # the first chunk of a long prompt reads nothing back
        loaded = load(case, device, config)
        captured = loaded.runner.graphs.captured
        for size, graph in captured.items():
            captured[size] = graph._replace(replay=self._timed(graph.replay))
        pairs = [socket.socketpair() for _ in range(1 + case.as_gpu)]
        front, *followers = (Channel(ours.detach()) for ours, _ in pairs)
        self._readers = [theirs for _, theirs in pairs]
        self._stepper = Stepper(0, front, followers)
        self._stepper.attach(loaded, engine.replace(engine.CONFIG, **config))
        rng = random.Random(0)
        for id, size in enumerate(case.prompts):
            prompt = rng.choices(range(case.vocab or 49152), k=size)
            options = {"max_new_tokens": steps, "seed": id} | case.sampling
            self._stepper.handle(engine.request(id, prompt, logprobs=None, **options))
        for _ in range(50):
            self.step()

    def step(self):
        """Run a step, and return its seconds of bookkeeping and of tensor operations."""
        self._in_model, began = 0.0, time.thread_time()
        self._stepper.step()
        elapsed = time.thread_time() - began
        for reader in self._readers:
            while select.select([reader], [], [], 0)[0]:
                reader.recv(1 << 20)
        on_device = self._marks[-1] - self._marks[-2]
        return elapsed - on_device, on_device - self._in_model

    def _marked(self, transfer):
        def marked(data):
            self._marks.append(time.thread_time())
            return transfer(data)

        return marked

    def _timed(self, replay):
        def timed(rows):
            began = time.thread_time()
            logits = replay(rows)
            self._in_model += time.thread_time() - began
            return logits

        return timed


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=320)
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the C kernels, since only this thread is timed
    print(machine())
    rows = []
    for name in arguments.cases or CASES:
        rank = Rank(CASES[name], arguments.steps)
        gc.collect()
        gc.freeze()  # a rank has frozen its imports, and has none of transformers' objects
        steps = [rank.step() for _ in range(arguments.steps)]
        totals = [sum(step) for step in steps]
        medians = map(statistics.median, (*zip(*steps, strict=True), totals))
        figures = *medians, statistics.mean(totals)
        rows.append([name, *(f"{figure * 1e6:,.0f}" for figure in figures)])
    print_table(["Microseconds a step", "Bookkeeping", "Tensor operations", "Both", "Mean"], rows)


if __name__ == "__main__":
    main()
