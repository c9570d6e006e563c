"""Measures what images cost, on a model with a vision tower.

- `answer`: the time to answer a chat about a new image over HTTP, beside transformers.
- `start`: exec to the first token of a text request with the weights evicted, beside a server that
  has `--language-model-only`.
- `stall`: the longest gap in a running stream while an image is encoded and prefilled, beside the
  longest while text is prefilled.
"""

import argparse
import base64
import io
import json
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from random import Random

from PIL import Image

from benchmarks.checkpoints import model_folder
from benchmarks.endpoints import Endpoint
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table, ratio
from benchmarks.page_cache import evict

PAUSE_SECONDS = 0.1  # lets the last contender's threads stop spinning
TOKEN_PIXELS = 32


def image_chat(rng, side, tokens):
    """Return a request with a new image, which no cache can have."""
    colours = Image.frombytes("RGB", (48, 48), rng.randbytes(48 * 48 * 3))
    colours.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is in this picture?"},
    ]
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"messages": [{"role": "user", "content": content}], **options}


def row(measure, ours, baseline, theirs):
    medians = [f"{statistics.median(times):.2f} s" for times in (ours, theirs)]
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    return [measure, medians[0], baseline, medians[1], f"{ratio(ours, theirs):.2f}", spread]


def measure_answers(args, folder):
    rng, rows = Random(0), []
    peer_command = [sys.executable, "-m", "benchmarks.transformers_images", folder]
    with Process([*LAUNCH_SERVER, folder]) as ours, Process(peer_command) as peer:
        ours.wait_settled()
        peer.wait_port()
        for server in (ours, peer):  # transformers prepares a kernel for each new shape
            server.until_ok("/v1/chat/completions", image_chat(rng, args.side, 2))
        for tokens in args.tokens:
            times, prompt_sizes = {ours: [], peer: []}, set()
            for server in latin_square(times, args.rounds):
                body = image_chat(rng, args.side, tokens)
                time.sleep(PAUSE_SECONDS)
                began = time.perf_counter()
                usage = server.until_ok("/v1/chat/completions", body)["usage"]
                times[server].append(time.perf_counter() - began)
                assert usage["completion_tokens"] == tokens, usage
                prompt_sizes.add(usage["prompt_tokens"])
            assert len(prompt_sizes) == 1, prompt_sizes
            measure = f"A new image, to token {tokens} of the answer"
            rows.append(row(measure, times[ours], "transformers", times[peer]))
    return rows


def first_text_token(folder, flags):
    if not evict(folder.glob("*.safetensors")):
        raise RuntimeError(f"the weights in {folder} stayed in the page cache")
    with Process([*LAUNCH_SERVER, folder, *flags]) as server:
        server.wait_port()
        server.until_ok("/v1/completions", {"prompt": "a", "max_tokens": 1, "temperature": 0})
        return server.elapsed()


def measure_starts(args, folder):
    times = {(): [], (flag := "--language-model-only",): []}
    for flags in times:  # an unmeasured run compiles bytecode, and caches the programs
        first_text_token(folder, flags)
    for flags in latin_square(times, args.start_rounds):
        times[flags].append(first_text_token(folder, flags))
    return [row("Exec to the first token of text", times[()], f"`{flag}`", times[flag,])]


def longest_gap(server, endpoint, path, body):
    """Return the longest wait for a running stream's next token, while `body` is answered."""
    stream = {"prompt": endpoint.prompt(4), "max_tokens": 4096, "ignore_eos": True, "stream": True}
    stream["logprobs"] = 0  # so that a token whose bytes are not yet text also has an event
    response = endpoint.send("POST", "/v1/completions", json.dumps(stream))
    with closing(response), ThreadPoolExecutor(1) as pool:
        events = (time.perf_counter() for line in response if line.startswith(b"data:"))
        arrivals, answer = [next(events)], pool.submit(server.until_ok, path, body)
        while not answer.done():
            arrivals.append(next(events))
        answer.result()
    return max(after - before for before, after in pairwise(arrivals))


def measure_stalls(args, folder):
    rng, gaps = Random(0), {"image": [], "text": []}
    with Process([*LAUNCH_SERVER, folder]) as server:
        server.wait_settled()
        endpoint = Endpoint(f"http://127.0.0.1:{server.port}", 1)
        for kind in latin_square(gaps, args.rounds):
            if kind == "image":
                request = "/v1/chat/completions", image_chat(rng, args.side, 1)
            else:
                prompt = endpoint.prompt((args.side // TOKEN_PIXELS) ** 2)
                request = "/v1/completions", {"prompt": prompt, "max_tokens": 1}
            gaps[kind].append(longest_gap(server, endpoint, *request))
    return [row("Longest gap in a stream", gaps["image"], "as many tokens of text", gaps["text"])]


def main():
    measures = {"answer": measure_answers, "start": measure_starts, "stall": measure_stalls}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="qwen3.5-2b-vision")
    parser.add_argument("--run", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--start-rounds", type=int, default=12, help="starts vary more")
    parser.add_argument("--side", type=int, default=768, help="of the image, in pixels")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32], help="in each answer")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    folder = model_folder(args.model)
    rows = [result for name in args.run for result in measures[name](args, folder)]
    print(machine())
    print_table([args.model, "launch-server", "Baseline", "Its time", "Ratio", "By round"], rows)


if __name__ == "__main__":
    main()
