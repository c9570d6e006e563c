"""Speculative decoding over HTTP: each method beside none, and beside llama.cpp's own lookup."""

import argparse
import http.client
import json
import re
import shutil
import signal
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.harness import (
    LAUNCH_SERVER,
    Process,
    latin_square,
    machine,
    print_table,
    ratio,
    request,
)
from benchmarks.quantized import gguf_for, model_folder

TEXT = (
    "The ferry to the outer islands leaves the old harbour at seven each morning, unless the wind "
    "is from the north. Passengers buy their tickets at the green hut beside the fish market, "
    "where a board shows the tides for the week. Bicycles travel free, but cars are booked a day "
    "ahead, since the deck holds only twelve. The crossing takes about ninety minutes. On the way "
    "the boat passes a lighthouse that was built in 1874, and in summer seals often lie on the "
    "rocks below it. There is a small cafe on board, which sells soup, bread and strong coffee. "
    "The last boat back leaves at half past five, and anyone who misses it will find rooms at the "
    "inn behind the church."
)
TOPICS = (
    "why the sky is blue", "a robot that learns to paint", "how bread is made",
    "the fall of Rome", "a walk through a city at night", "how vaccines work",
    "learning a language as an adult", "life at the bottom of the sea",
)  # fmt: skip
QUOTE = f"Repeat this text exactly, word for word.\n\n{TEXT}"
REWRITE = (
    f"Rewrite this text, with 'ship' in place of 'ferry' and 'boat'. Change nothing else.\n\n{TEXT}"
)
OPEN = [f"Write a long essay about {topic}." for topic in TOPICS]
# The prompts that run at once, in a given round, and the temperature.
WORKLOADS = {
    "quote": (lambda turn: [QUOTE], 0),
    "rewrite": (lambda turn: [REWRITE], 0),
    "open": (lambda turn: [OPEN[turn % 8]], 0),
    "open, sampled": (lambda turn: [OPEN[turn % 8]], 0.8),
    "8 open": (lambda turn: OPEN, 0),
    "8 rewrites": (lambda turn: [REWRITE] * 8, 0),
}
LOOKUP = ["--spec-type", "ngram-simple"]
SHORT_MATCHES = ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 15]


def commands():
    """By name: the command, and the name of the one that it is compared with."""
    ours, draft = [*LAUNCH_SERVER, model_folder("smollm2-360m")], model_folder("smollm2")
    found = {
        "none": (ours, None),
        "NGRAM": ([*ours, "--speculative-algorithm", "NGRAM"], "none"),
        "135M drafts": ([*ours, "--speculative-draft-model-path", draft], "none"),
    }
    if shutil.which("llama-server"):
        peer = ["llama-server", "--model", gguf_for("smollm2-360m"), "--host", "127.0.0.1"]
        peer += ["--parallel", 8, "--ctx-size", 8 * 1024, "--cache-ram", 0]
        found["llama.cpp"] = peer, None
        found["its lookup"] = [*peer, *LOOKUP], "llama.cpp"
        found["of 3 tokens"] = [*peer, *LOOKUP, *SHORT_MATCHES], "llama.cpp"
    return found


def chat(port, label, prompt, temperature, tokens):
    """The text, its tokens, and when the first came. The label keeps it out of the cache."""
    messages = [{"role": "system", "content": f"{label}. You are a helpful assistant."}]
    body = {"messages": [*messages, {"role": "user", "content": prompt}], "max_tokens": tokens}
    body |= {"temperature": temperature, "seed": 1, "top_k": 40, "top_p": 1, "min_p": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    response, text, first = connection.getresponse(), "", None
    assert response.status == 200, response.read()
    for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
        text += "".join(each["delta"].get("content") or "" for each in event["choices"])
        first = first or (time.perf_counter() if text else None)
    return text, event["usage"]["completion_tokens"], first or time.perf_counter()


def measure(server, workload, turn, tokens):
    """Tokens a second, over the whole request and from the first token on; and the texts."""
    (prompts, temperature), began = WORKLOADS[workload], time.perf_counter()

    def ask(numbered):
        label = f"{list(WORKLOADS).index(workload)}{numbered[0]}{turn}"
        return chat(server.port, label, numbered[1], temperature, tokens)

    with ThreadPoolExecutor(8) as pool:
        texts, counts, firsts = zip(*pool.map(ask, enumerate(prompts(turn))), strict=True)
    end = time.perf_counter()
    return sum(counts) / (end - began), (sum(counts) - 1) / (end - min(firsts)), texts


def draft_counts(server):
    page = request(server.port, "/metrics")[1].decode()
    found = re.findall(r"(?m)^launch_server_draft_(?:accepted_)?tokens_total{.*} (.*)", page)
    return [float(count) for count in found] or [0, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="+", choices=WORKLOADS, default=["quote", "rewrite", "open"])
    parser.add_argument("--only", nargs="+", help="the names of the servers to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=160, help="the most in a reply")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    chosen = {n: c for n, c in commands().items() if n in (args.only or [n])}
    whole, reply = defaultdict(list), defaultdict(list)  # by workload and server
    drafts = defaultdict(lambda: [0, 0])
    with ExitStack() as stack:
        servers = {name: stack.enter_context(Process(c)) for name, (c, _) in chosen.items()}
        for name, server in servers.items():
            server.wait_port()
            if "llama-server" in chosen[name][0]:
                server.until_ok("/health")
            else:
                server.wait_settled()
            chat(server.port, "Warm", "Hello", 0, 4)
        for turn in range(args.rounds):
            for workload in args.run:
                texts = {}
                for name in list(latin_square(servers, turn + 1))[-len(servers) :]:
                    key, before = (workload, name), draft_counts(servers[name])
                    *speeds, texts[name] = measure(servers[name], workload, turn, args.tokens)
                    whole[key].append(speeds[0])
                    reply[key].append(speeds[1])
                    counts = zip(drafts[key], draft_counts(servers[name]), before, strict=True)
                    drafts[key] = [total + after - old for total, after, old in counts]
                for name, (_, base) in chosen.items():
                    assert base != "none" or texts[name] == texts[base], f"{name} changed the text"
    report(args.run, chosen, whole, reply, drafts)


def report(workloads, chosen, whole, reply, drafts):
    def cell(runs, workload, name):
        own, base = runs[workload, name], chosen[name][1]
        gain = f" ({ratio(own, runs[workload, base]):.2f})" if base else ""
        return f"{statistics.median(own):.1f}{gain}"

    print(machine())
    for title, runs in (("Tokens/s, with the prefill", whole), ("From the first token", reply)):
        rows = [[each, *(cell(runs, each, name) for name in chosen)] for each in workloads]
        print_table([title, *chosen], rows)
        print()
    ours = [name for name, (_, base) in chosen.items() if base == "none"]
    rows = [[w, *("{1:.0f} of {0:.0f}".format(*drafts[w, n]) for n in ours)] for w in workloads]
    print_table(["Accepted, of drafted", *ours], rows)


if __name__ == "__main__":
    main()
