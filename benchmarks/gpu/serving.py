"""Starts and times servers on the GPU, for the steps that need one."""

import random
import time
from pathlib import Path

from benchmarks.gpu.environment import unused_patterns
from benchmarks.harness import LAUNCH_SERVER, Process

QWEN3_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_random = random.Random(0)


def start_server(run, folder, *flags, env=None):
    command = [*LAUNCH_SERVER, folder, "--device", "cuda", *flags]
    if not run.rehearse:
        return Process(command, env=env)
    from tests import simulator

    command += [*simulator.FLAGS, "--cuda-graph-max-bs", 2]
    return Process(command, env=simulator.environment(env))


def check_libraries(run, server):
    """Fail if the server has found another copy of a hidden library, such as a CUDA toolkit's."""
    if run.as_image:
        names = [Path(pattern).name for pattern in unused_patterns() if ".so" in pattern]
        found = [path for path in server.mapped_files() if any(map(path.match, names))]
        assert not found, f"the server has loaded {found}, which the image leaves out"


def record_start(run, name, server):
    """Wait for a new server's first token, and record its time and the phases of the start."""
    server.wait_port()
    server.until_ok("/v1/completions", {"prompt": "a", "max_tokens": 1})
    seconds, timeline = server.elapsed(), server.until_ok("/startup")
    phases = [phase for phase in timeline["phases"] if phase["end_s"] is not None]
    spans = ", ".join(f"{p['name']} {p['start_s']:.2f}-{p['end_s']:.2f}" for p in phases)
    text = f"first token at {seconds:.2f} s in {timeline['mode']} mode\n    {spans}"
    run.record(name, text, seconds=seconds, mode=timeline["mode"], phases=phases)
    return seconds


def random_prompt(length):
    return _random.choices(range(1000), k=length)  # the smallest vocabulary has 1,024 tokens


def time_batch(server, batch, length, steps, sampling, **options):
    """Return the seconds of a batch's prefill, and of each decode step after it."""
    body = {"input_ids": [random_prompt(length) for _ in range(batch)]} | options

    def seconds(tokens):
        limits = {"max_new_tokens": tokens, "ignore_eos": True}
        began = time.perf_counter()
        replies = server.until_ok("/generate", body | {"sampling_params": sampling | limits})
        elapsed = time.perf_counter() - began
        assert all(len(reply["output_ids"]) == tokens for reply in replies), replies[0]
        return elapsed

    # After the first request, the prompts are in the prefix cache.
    prefill, cached, whole = seconds(1), seconds(1), seconds(1 + steps)
    return prefill, (whole - cached) / steps


def record_batch(run, name, server, batch, length, steps, sampling, **options):
    """Time a batch, and return the seconds of a decode step."""
    if run.rehearse:
        batch, length, steps = min(batch, 2), min(length, 20), 4
    prefill, step = time_batch(server, batch, length, steps, sampling, **options)
    text = f"prefill {prefill * 1e3:.1f} ms, {batch * length / prefill:,.0f} tokens/s; "
    text += f"decode {step * 1e3:.2f} ms a token, {batch / step:,.0f} tokens/s"
    figures = {"batch": batch, "length": length, "prefill_s": prefill, "step_s": step}
    run.record(f"{name}, {batch} x {length}", text, **figures)
    return step
