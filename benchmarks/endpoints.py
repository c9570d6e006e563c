"""The clients of `benchmarks.decode`. Each has a method for every measure that it supports."""

import http.client
import json
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.harness import Process
from launcher.host import usable_cores

PREFILL_TOKENS = 512
OPENVINO_PYTHON = Path(__file__).parents[1] / ".tools/openvino/bin/python"


def random_prompt(rng, length):
    return [rng.randrange(300, 1000) for _ in range(length)]


class Endpoint:
    """Measures an OpenAI-compatible server over HTTP."""

    def __init__(self, url, tokens):
        self.url, self.tokens, self.rng = urlsplit(url), tokens, random.Random(0)
        self.model = json.load(self.send("GET", "/v1/models"))["data"][0]["id"]
        self.long_prompt, self.last_prompt = self.prompt(2048), self.prompt(PREFILL_TOKENS)

    def one(self):
        return self.tokens / self.stream(self.prompt(4), self.tokens)[-1]

    def eight(self):
        began = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.stream, [self.prompt(4) for _ in range(8)], [self.tokens] * 8))
        return 8 * self.tokens / (time.perf_counter() - began)

    def long(self):
        first, end = self.stream(self.long_prompt, self.tokens + 1)
        return self.tokens / (end - first)

    def prefill(self):
        self.last_prompt = self.prompt(PREFILL_TOKENS)
        return 1e3 * self.stream(self.last_prompt, 1)[-1]

    def cached(self):
        self.stream(self.last_prompt, 1)
        return 1e3 * statistics.median(self.stream(self.last_prompt, 1)[-1] for _ in range(5))

    def neighbour(self):
        """Measure one stream while a busy process takes a share of one core."""
        with Process([sys.executable, "-S", "-c", "while True: pass"], server=False) as busy:
            os.sched_setaffinity(busy.child.pid, [max(os.sched_getaffinity(0))])
            return self.one()

    def prompt(self, length):
        return random_prompt(self.rng, length)

    def stream(self, prompt, tokens):
        """Stream a completion, and return the seconds to its first event and to its end."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True}
        began = time.perf_counter()
        response = self.send("POST", "/v1/completions", json.dumps(body))
        response.readline()
        first = time.perf_counter() - began
        response.read()
        return first, time.perf_counter() - began

    def send(self, method, path, body=None):
        connection = http.client.HTTPConnection(self.url.netloc, timeout=600)
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response


class OpenVino:
    """Measures OpenVINO GenAI around its `generate` call, so it pays for no HTTP or detokenizing.

    The worker has a network namespace of its own, in which even loopback is down.
    """

    def __init__(self, stack, gguf, tokens):
        self.tokens, self.rng = tokens, random.Random(0)
        worker = [OPENVINO_PYTHON, "-I", Path(__file__).with_name("openvino_worker.py")]
        command = ["unshare", "--map-root-user", "--net", *worker, gguf, usable_cores()]
        self._process = stack.enter_context(Process(command, server=False))
        self._read_until(b"ready")

    def one(self):
        return self.tokens / self._generate(1, 4, self.tokens)

    def eight(self):
        return 8 * self.tokens / self._generate(8, 4, self.tokens)

    def prefill(self):
        return 1e3 * self._generate(1, PREFILL_TOKENS, 1)

    def _generate(self, streams, prompt_tokens, tokens):
        prompts = [random_prompt(self.rng, prompt_tokens) for _ in range(streams)]
        self._process.child.stdin.write(json.dumps([prompts, tokens]).encode() + b"\n")
        self._process.child.stdin.flush()
        return float(self._read_until(b"seconds"))

    def _read_until(self, prefix):
        """Skip OpenVINO's own output, and return the rest of the line that starts with `prefix`."""
        for line in self._process.child.stdout:
            if line.startswith(prefix):
                return line.removeprefix(prefix)
        raise RuntimeError(f"OpenVINO ended:\n{self._process.output()}")
