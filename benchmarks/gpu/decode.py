"""The step that times Qwen3-8B's prefill and decode, and how long a prompt stalls a decode."""

import http.client
import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.gpu.serving import (
    QWEN3_SAMPLING,
    check_libraries,
    random_prompt,
    record_batch,
    start_server,
    time_batch,
)
from benchmarks.gpu.start import large_model
from benchmarks.gpu.timing import copy_bandwidth
from benchmarks.quantized import token_bytes

# Rows, tokens in each prompt, and the sampling parameters that the family ships with.
LOADS = {
    "Qwen3's sampling": (32, 1024, QWEN3_SAMPLING),
    "Qwen2.5's sampling": (128, 128, QWEN3_SAMPLING | {"top_p": 0.8, "repetition_penalty": 1.05}),
    "Llama 3's sampling": (256, 64, {"temperature": 0.6, "top_p": 0.9}),
    "greedy": (256, 64, {"temperature": 0}),
    "long context": (1, 16384, QWEN3_SAMPLING),
}


def time_decode(run):
    folder = large_model(run)
    with run.gpu():
        bandwidth = copy_bandwidth(1 << (12 if run.rehearse else 29))
    with start_server(run, folder, "--incremental-streaming-output") as server:
        server.wait_settled()
        time_batch(server, 1, 20, 2, QWEN3_SAMPLING)
        with run.attempt(name := "share of the copy bandwidth"):
            step = record_batch(run, "Qwen3's sampling", server, 1, 128, 256, QWEN3_SAMPLING)
            share = token_bytes(folder, folder) / step / bandwidth
            text = f"{share:.1%} of {bandwidth / 1e9:.0f} GB/s"
            run.record(name, text, share=share, bytes_per_second=bandwidth)
        for length in (16,) if run.rehearse else (16, 256, 2048):
            with run.attempt(name := f"stall by a prompt of {length}"):
                _record_stall(run, name, server, length)
        for name, (batch, length, sampling) in LOADS.items():
            if run.selects(name):
                with run.attempt(name):
                    record_batch(run, name, server, batch, length, 64, sampling)
        check_libraries(run, server)


def _record_stall(run, name, server, length):
    """Send prompts while one request streams, and record the longest gap that each one causes."""
    sampling = {"temperature": 0, "max_new_tokens": 900, "ignore_eos": True}
    body = {"input_ids": random_prompt(16), "sampling_params": sampling, "stream": True}
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    with closing(connection), ThreadPoolExecutor(1) as pool:
        connection.request(
            "POST", "/generate", json.dumps(body), {"Content-Type": "application/json"}
        )
        arrivals = (time.perf_counter() for line in connection.getresponse() if line.strip())
        usual, stalls = statistics.median(_gaps(list(itertools.islice(arrivals, 8)))), []
        for _ in range(1 if run.rehearse else 7):
            prompt = {"input_ids": random_prompt(length), "sampling_params": {"max_new_tokens": 1}}
            times, reply = [next(arrivals)], pool.submit(server.until_ok, "/generate", prompt)
            while not reply.done():
                times.append(next(arrivals))
            reply.result()
            stalls.append(max(_gaps([*times, *itertools.islice(arrivals, 3)])))
    stall = statistics.median(stalls)
    text = f"{stall * 1e3:.1f} ms between two tokens, against {usual * 1e3:.1f} ms without it"
    run.record(name, text, stall_s=stall, step_s=usual, stalls_s=stalls)


def _gaps(times):
    return [after - before for before, after in itertools.pairwise(times)]
