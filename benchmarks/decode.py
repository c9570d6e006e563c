"""Measures prefill and decode over HTTP, beside llama.cpp, OpenVINO GenAI and the machine's limits.

The limits are a bare read loop for decode, and torch's float32 matmul for prefill. A quantized
variant, such as qwen3-1.7b-awq, runs beside its bfloat16 model and llama.cpp's Q4_0.
"""

import argparse
import json
import shutil
import signal
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.bandwidth import ReadLoop
from benchmarks.endpoints import OPENVINO_PYTHON, PREFILL_TOKENS, Endpoint, OpenVino
from benchmarks.gguf_copy import gguf_copy
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table, ratio
from benchmarks.quantized import base_of, gguf_for, model_folder, token_bytes
from benchmarks.torch_matmul import TorchMatmul
from launcher.host import usable_cores

OURS, OURS_BF16, OPENVINO = "launch-server", "ours in bf16", "OpenVINO"
MEASURES = {
    "one": "Tokens/s, 1 stream",
    "eight": "Tokens/s, 8 streams",
    "long": "Tokens/s, 1 stream after 2,048 tokens",
    "prefill": f"First token after {PREFILL_TOKENS}, ms",
    "cached": "The same, cached, ms",
}
TIMES = ("prefill", "cached")  # the other measures are speeds
OPENVINO_FAMILIES = ("llama", "qwen2", "qwen3")  # those that it reads from GGUF
PAUSE_SECONDS = 0.1  # lets the last contender's threads stop spinning


def contenders(model, peers):
    """Return the weights of each contender by its name, with ours first."""
    weights = {OURS: (folder := model_folder(model))}
    if base := base_of(model):
        weights[OURS_BF16] = model_folder(base)
    if "llama.cpp" in peers and not shutil.which("llama-server"):
        print("llama-server is not on the PATH, so llama.cpp is left out.")
    elif "llama.cpp" in peers:
        weights["llama.cpp Q4_0" if base else "llama.cpp"] = gguf_for(model)
        weights |= {"Q4_0, bf16 head": gguf_for(model, same_head=True)} if base else {}
    family = json.loads((folder / "config.json").read_text())["model_type"]
    if "openvino" in peers and not base and family in OPENVINO_FAMILIES:
        if OPENVINO_PYTHON.exists():
            weights[OPENVINO] = gguf_copy(model, folder, float16=True)
        else:
            print("OpenVINO is left out. Install it with `make .tools/openvino/.installed`.")
    return weights


def start_server(stack, weights):
    if weights.suffix != ".gguf":
        ours = stack.enter_context(Process([*LAUNCH_SERVER, weights]))
        ours.wait_settled()
        return ours
    flags = ["--model", weights, "--parallel", 8, "--ctx-size", 8 * 2304]
    # Without `--cache-ram 0`, each request would wait while the previous prompt's state is saved.
    flags += ["--threads", usable_cores(), "--cache-ram", 0]
    peer = stack.enter_context(Process(["llama-server", *flags, "--host", "127.0.0.1"]))
    peer.wait_port()
    peer.until_ok("/health")
    return peer


def run_rounds(args, endpoints, loop, matmul):
    """Return the results of every round, by measure and then by contender."""
    runs = defaultdict(lambda: defaultdict(list))
    for endpoint in endpoints.values():  # a peer may compile a kernel for each new shape
        tokens, endpoint.tokens = endpoint.tokens, 2
        for measure in {"one", "eight", "prefill"}.intersection(args.run):
            getattr(endpoint, measure)()
        endpoint.tokens = tokens
    for turn in range(args.rounds):
        for measure in args.run:
            for name in list(latin_square(endpoints, turn + 1))[-len(endpoints) :]:
                if measure == "neighbour" and name != OURS:
                    continue  # a peer whose threads spin can take minutes over it
                if not hasattr(endpoints[name], measure):
                    continue
                time.sleep(PAUSE_SECONDS)
                runs[measure][name].append(getattr(endpoints[name], measure)())
                if (measure, name) == ("one", OURS):
                    runs["limit"]["read"].append(loop.passes_per_second(max(1, args.tokens // 4)))
                if (measure, name) == ("prefill", OURS):
                    runs["limit"]["matmul"].append(matmul.milliseconds())
    return runs


def speedup(measure, results, others):
    """Format our speed over that of the fastest of `others`, or return "" if none of them ran."""
    if not (ratios := [ratio(results[OURS], results[name]) for name in others if results[name]]):
        return ""
    return f"{1 / max(ratios) if measure in TIMES else min(ratios):.2f}"


def report(args, runs, names, bytes_read):
    others = {f"speed over {name}": [name] for name in names[1:]}
    if len(peers := [name for name in names if name not in (OURS, OURS_BF16)]) > 1:
        others["over the fastest peer"] = peers
    rows = []
    for measure in filter(MEASURES.get, args.run):
        results = runs[measure]
        medians = [f"{statistics.median(results[n]):.1f}" if results[n] else "" for n in names]
        speedups = [speedup(measure, results, group) for group in others.values()]
        rows.append([MEASURES[measure], *medians, *speedups])
    sizes = [f"{bytes_read[name] / 1e6:.0f}" if name in bytes_read else "" for name in names]
    rows.append(["Weights read for a token, MB", *sizes, *[""] * len(others)])
    print_table([args.model, *names, *others], rows)


def report_limits(runs, weight_bytes, matmul):
    if one := runs["one"][OURS]:
        loop = runs["limit"]["read"]
        bandwidth = statistics.median(loop) * weight_bytes / 1e9
        print(f"One stream reads at {ratio(one, loop):.0%} of a bare loop's {bandwidth:.1f} GB/s.")
        if crowded := runs["neighbour"][OURS]:
            print(f"Beside a busy process it keeps {ratio(crowded, one):.0%} of its speed.")
    if times := runs["limit"]["matmul"]:
        share = ratio(times, runs["prefill"][OURS])
        gflops = matmul.operations / statistics.median(times) / 1e6
        print(f"Prefill reaches {share:.0%} of the {gflops:.0f} GFLOPS of torch's float32 matmul.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2")
    measures, peers = [*MEASURES, "neighbour"], ["llama.cpp", "openvino"]
    parser.add_argument("--run", nargs="+", choices=measures, default=measures)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--url", help="a server that you have started with the same model")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=96, help="in each stream")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    weights, cores = contenders(args.model, args.peers), usable_cores()
    bytes_read = {name: token_bytes(path, weights[OURS]) for name, path in weights.items()}
    with ExitStack() as stack:
        servers = {n: start_server(stack, path) for n, path in weights.items() if n != OPENVINO}
        urls = {name: f"http://127.0.0.1:{server.port}" for name, server in servers.items()}
        urls |= {args.url: args.url} if args.url else {}
        endpoints = {name: Endpoint(url, args.tokens) for name, url in urls.items()}
        if OPENVINO in weights:
            endpoints[OPENVINO] = OpenVino(stack, weights[OPENVINO], args.tokens)
        loop = ReadLoop(bytes_read[OURS], cores) if "one" in args.run else None
        unquantized = weights.get(OURS_BF16, weights[OURS])
        matmul = TorchMatmul(unquantized, PREFILL_TOKENS, cores) if "prefill" in args.run else None
        runs = run_rounds(args, endpoints, loop, matmul)
        idle_from = servers[OURS].cpu_seconds()
        time.sleep(3)
        idle = (servers[OURS].cpu_seconds() - idle_from) / 3
    print(machine())
    report(args, runs, list(endpoints), bytes_read)
    report_limits(runs, bytes_read[OURS], matmul)
    print(f"Idle: {idle:.2%} of a core.")


if __name__ == "__main__":
    main()
