"""Serving speed over HTTP, beside transformers' `generate` and any OpenAI-compatible server."""

import argparse
import http.client
import json
import random
import shutil
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

from benchmarks.checkpoints import model_folder
from benchmarks.gguf_copy import gguf_copy
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table

NEW_TOKENS = 96
COLUMNS = ["tokens/s, 1 stream", "tokens/s, 8 streams", "ms after 512", "ms after 512, cached"]


class Endpoint:
    def __init__(self, url):
        self.url = urlsplit(url)
        self.model = json.load(self.send("GET", "/v1/models"))["data"][0]["id"]

    def send(self, method, path, body=None):
        connection = http.client.HTTPConnection(self.url.netloc, timeout=600)
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response

    def stream(self, prompt, tokens):
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True}
        self.send("POST", "/v1/completions", json.dumps(body)).read()

    def seconds(self, prompts, tokens):
        began = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda prompt: self.stream(prompt, tokens), prompts))
        return time.perf_counter() - began

    def measure(self, prompt):
        long = prompt(512)
        return [
            NEW_TOKENS / self.seconds([prompt(4)], NEW_TOKENS),
            8 * NEW_TOKENS / self.seconds([prompt(4) for _ in range(8)], NEW_TOKENS),
            1e3 * self.seconds([long], 1),
            1e3 * self.seconds([long], 1),
        ]


class Generate:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")

    def seconds(self, prompt, tokens):
        import torch

        began = time.perf_counter()
        self.model.generate(
            torch.tensor([prompt]), min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False
        )
        return time.perf_counter() - began

    def measure(self, prompt):
        return [NEW_TOKENS / self.seconds(prompt(4), NEW_TOKENS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2")
    parser.add_argument("--url", help="a server that you have started with the same model")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    folder, rng = model_folder(args.model), random.Random(0)

    def prompt(length):
        return [rng.randrange(300, 1000) for _ in range(length)]

    with ExitStack() as stack:
        ours = stack.enter_context(Process([*LAUNCH_SERVER, folder]))
        ours.wait_settled()
        contenders = {
            "transformers generate": Generate(folder),
            "launch-server": Endpoint(f"http://127.0.0.1:{ours.port}"),
        }
        if shutil.which("llama-server"):
            flags = ["--model", gguf_copy(args.model, folder), "--parallel", 8, "--ctx-size", 8192]
            peer = stack.enter_context(Process(["llama-server", *flags, "--host", "127.0.0.1"]))
            peer.wait_port()
            peer.until_ok("/health")
            contenders["llama.cpp"] = Endpoint(f"http://127.0.0.1:{peer.port}")
        if args.url:
            contenders[args.url] = Endpoint(args.url)
        runs = defaultdict(list)
        for name in latin_square(contenders, args.rounds):
            runs[name].append(contenders[name].measure(prompt))
    medians = {n: [*map(statistics.median, zip(*each, strict=True))] for n, each in runs.items()}
    print(machine())
    rows = [[n, *(f"{x:.0f}" for x in m), *[""] * (4 - len(m))] for n, m in medians.items()]
    print_table([args.model, *COLUMNS], rows)
    (base,), (one, eight, cold, cached) = medians["transformers generate"], medians["launch-server"]
    print(f"Over generate: {one / base:.2f} times with 1 stream, {eight / base:.2f} with 8.")
    print(f"A cached prefix: {cold / cached:.1f} times as fast.")


if __name__ == "__main__":
    main()
