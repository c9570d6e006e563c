"""The steps that serve models on the GPU, compare them with transformers, and time them."""

import multiprocessing
import os
import re
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.checkpoints import HOME, SHAPES
from benchmarks.gpu import models
from benchmarks.gpu.models import Checkpoint
from benchmarks.gpu.serving import (
    QWEN3_SAMPLING,
    check_libraries,
    random_prompt,
    record_batch,
    record_start,
    start_server,
)
from benchmarks.harness import machine, request

# One layer of Qwen3-8B, one of Qwen3-30B-A3B with half of its experts, and four of Qwen3.5-2B.
DENSE = (4096, 1, 32, 8, 12288, 32768, False)
EXPERTS = (2048, 1, 32, 4, 768, 32768, False, (64, 8))
HYBRID = (2048, 4, 8, 2, 6144, 32768, 16)
WHOLE_VOCABULARY = (2048, 1, 16, 8, 6144, 151936, True)
# The prompts of each batch. Their sums are in each range of tokens that has its own variants.
BATCHES = [[9], [40], [100], [240, 20, 9]]
SCORED = 8  # the last tokens of each prompt that are compared, and also the tokens to generate
PATTERN = "[a-m]{4000}"


class Kind(NamedTuple):
    checkpoint: Checkpoint
    # The most that the median token's log-probability may differ from transformers', as a share of
    # the spread of the logits. An unrelated model's differs by about 1.
    tolerance: float = 0.08
    flags: tuple = ()
    sampling: dict | None = None  # what each request adds in order to use the feature


FIRST = Kind(Checkpoint(SHAPES["tiny"], 1), flags=("--startup-weight-load-mode", "overlap"))
KINDS = {
    "dense": Kind(Checkpoint(DENSE, 8)),
    "4-bit": Kind(Checkpoint(DENSE, 8, "awq")),
    "FP8 by channel": Kind(Checkpoint(DENSE, 8, "fp8-channels"), 0.4),
    "FP8 by block": Kind(Checkpoint(DENSE, 8, "fp8-blocks"), 0.4),
    "experts": Kind(Checkpoint(EXPERTS, 8), 0.2),
    "experts in 4 bits": Kind(Checkpoint(EXPERTS, 8, "awq"), 0.2),
    "experts in FP8": Kind(Checkpoint(EXPERTS, 8, "fp8-blocks"), 0.4),
    "hybrid": Kind(Checkpoint(HYBRID, 2, is_hybrid=True), 0.2),
    "adapters": Kind(Checkpoint(DENSE, 8, "adapter")),
    "grammars": Kind(Checkpoint(WHOLE_VOCABULARY, 8), sampling={"regex": PATTERN}),
    # The bias makes the model repeat one token, so that the lookup finds drafts.
    "speculation": Kind(
        Checkpoint(DENSE, 8),
        flags=("--speculative-algorithm", "NGRAM"),
        sampling={"logit_bias": {"7": 100}},
    ),
}


def check_first(run):
    """Show the machine, and check that a small model starts in overlap mode and is right."""
    with run.gpu():
        text = f"{torch.cuda.get_device_name()}, {machine()}, Triton {version('triton')}"
    run.record("machine", text, machine=text)
    _check_kinds(run, {"small model": FIRST}, is_timed=False)


def check_models(run):
    """Check a model of each kind, all at once, and then time each one while the others idle."""
    kinds = {name: kind for name, kind in KINDS.items() if run.selects(name)}
    if run.rehearse:
        kinds = {name: k._replace(checkpoint=_shrunk(k.checkpoint)) for name, k in kinds.items()}
    _check_kinds(run, kinds, is_timed=True)


def _shrunk(checkpoint):
    experts = [(4, 2)] * (checkpoint.shape == EXPERTS)
    shape = (128, 1, 2, 1, 256, 1024, False, *experts)
    shape = (64, 4, 1, 1, 64, 1024, 1) if checkpoint.is_hybrid else shape
    return checkpoint._replace(shape=shape, repeats=2)


def _check_kinds(run, kinds, is_timed):
    cores = len(os.sched_getaffinity(0))
    at_once = max(min(cores, len(kinds)), 1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([models.__name__, "transformers.models.qwen3.modeling_qwen3"])
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as scratch, ExitStack() as servers:
        served = [
            _Served(run, name, kind, Path(scratch, str(number)))
            for number, (name, kind) in enumerate(kinds.items())
        ]
        with (
            ProcessPoolExecutor(at_once, context, torch.set_num_threads, [min(cores, 4)]) as pool,
            ThreadPoolExecutor(at_once) as threads,
        ):
            for model in served:
                threads.submit(model.start_and_check, pool, servers)
        for model in served:
            if is_timed and model.has_answered:
                model.time()


class _Served:
    """One kind of model, with its files and its server."""

    def __init__(self, run, name, kind, folder):
        self._run, self._name, self._kind, self._folder = run, name, kind, folder
        self._options = {"lora_path": "tuned"} if kind.checkpoint.change == "adapter" else {}
        self.has_answered = False

    def start_and_check(self, pool, servers):
        run, kind, folder = self._run, self._kind, self._folder
        with run.attempt(self._name):
            pool.submit(models.save, kind.checkpoint, folder).result()
            # All of the servers share the GPU, so none may take the default share of its memory.
            flags = [*kind.flags, "--max-total-tokens", 20480, "--max-running-requests", 64]
            flags += ["--lora-paths", f"tuned={folder / 'adapter'}"] * bool(self._options)
            self._server = servers.enter_context(start_server(run, folder / "served", *flags))
            record_start(run, f"{self._name}, start", self._server)
            self._server.wait_settled()
            sequences, ours = self._generate()
            self.has_answered = True
            scores = pool.submit(models.score, kind.checkpoint, folder, sequences, 2 * SCORED)
            self._compare(ours, scores.result())
            check_libraries(run, self._server)

    def _generate(self):
        """Return the sequences, and our log-probabilities of the last tokens of each."""
        sampling = {"temperature": 0, "max_new_tokens": SCORED, "ignore_eos": True}
        body = {"sampling_params": sampling | (self._kind.sampling or {}), "return_logprob": True}
        sequences, logprobs = [], []
        for lengths in BATCHES[:2] if self._run.rehearse else BATCHES:
            prompts = [random_prompt(length) for length in lengths]
            inputs = {"input_ids": prompts, "logprob_start_len": 0} | self._options
            replies = self._server.until_ok("/generate", body | inputs)
            for prompt, reply in zip(prompts, replies, strict=True):
                info = reply["meta_info"]
                entries = info["input_token_logprobs"][-SCORED:] + info["output_token_logprobs"]
                sequences.append(prompt + reply["output_ids"])
                logprobs.append([logprob for logprob, _, _ in entries])
                if "regex" in body["sampling_params"]:
                    assert re.fullmatch("[a-m]+", reply["text"]), reply["text"]
        return sequences, logprobs

    def _compare(self, ours, scores):
        """Use the median of each prompt and each output, since rounding moves a few tokens far."""
        errors = {"prefill": [], "decode": []}
        for logprobs, expected in zip(ours, scores, strict=True):
            each = [abs(a - b.logprob) / b.spread for a, b in zip(logprobs, expected, strict=True)]
            errors["prefill"].append(statistics.median(each[:SCORED]))
            errors["decode"].append(statistics.median(each[SCORED:]))
        if not self._kind.sampling:  # how far the greedy tokens are from transformers' best
            gaps = [(s.best - s.logprob) / s.spread for row in scores for s in row[SCORED:]]
            errors["greedy"] = [statistics.median(gaps)]
        text = "; ".join(
            f"{stage} " + " ".join(f"{error:.3f}" for error in values)
            for stage, values in errors.items()
        )
        self._run.record(f"{self._name}, distance from transformers", text, **errors)
        tolerance = self._kind.tolerance
        assert all(e <= tolerance for values in errors.values() for e in values), f"{tolerance=}"

    def time(self):
        run, server, feature = self._run, self._server, self._kind.sampling or {}
        with run.attempt(self._name):
            for batch, length in [(1, 16)] if run.rehearse else [(1, 16), (64, 128)]:
                sizes = server, batch, length, 64
                record_batch(run, self._name, *sizes, QWEN3_SAMPLING | feature, **self._options)
                if feature or self._options:
                    record_batch(run, f"{self._name} unused", *sizes, QWEN3_SAMPLING)
            if "--speculative-algorithm" in self._kind.flags:
                metrics = request(server.port, "/metrics")[1].decode()
                accepted = re.search(r"^\w*draft_accepted_tokens_total\S* (\S+)", metrics, re.M)
                assert float(accepted[1]), "no draft was accepted"
