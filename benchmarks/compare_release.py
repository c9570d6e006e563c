"""Compares this checkout with another: log-probabilities, the cold start and decode speed.

    python -m benchmarks.compare_release ../other-checkout

Both run in this Python environment, each with the C kernels that were built in its own folder.
The exit status is 1 if any token or log-probability differs.
"""

import argparse
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.checkpoints import model_folder
from benchmarks.endpoints import Endpoint
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table, ratio
from benchmarks.page_cache import evict
from tests.support.editing import to_fp8
from tests.support.int4 import Scheme, to_int4
from tests.support.models import save_model, tiny_hybrid, tiny_model, tiny_moe

THIS = Path(__file__).parents[1]
SEEDED = {"temperature": 0.8, "sampling_seed": 1}
SAMPLING = {
    "greedy": {"temperature": 0},
    "seeded": SEEDED,
    "truncated": SEEDED | {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    "penalties": SEEDED
    | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    | {"logit_bias": {"40": 2}},
}
# The longest takes two prefill chunks on the CPU.
PROMPTS = [[(7 * index + length) % 256 for index in range(length)] for length in (1, 37, 300)]


def start(checkout, folder):
    command = ["env", f"--chdir={checkout}", *LAUNCH_SERVER, folder.resolve(), "--device", "cpu"]
    return Process(command, env={"PYTHONPATH": str(checkout)})


def save_tiny_models(scratch):
    """Save a tiny model of each kind, and return their folders by name."""
    models = {
        "dense": tiny_model("llama"),
        "dense bf16": tiny_model("qwen3").bfloat16(),
        "MoE": tiny_moe("qwen2_moe"),
        "hybrid": tiny_hybrid(),
        "4-bit": tiny_model("qwen2"),
        "FP8": tiny_model("llama"),
    }
    folders = {name: save_model(model, scratch / name) for name, model in models.items()}
    to_int4(folders["4-bit"], Scheme("awq"))
    to_fp8(folders["FP8"], "compressed-tensors", "channel")
    return folders


def tokens_and_logprobs(server, sampling):
    """Generate from `PROMPTS` in one batch, and return every token and log-probability."""
    body = {"input_ids": PROMPTS, "return_logprob": True, "top_logprobs_num": 5}
    body["sampling_params"] = sampling | {"max_new_tokens": 24, "ignore_eos": True}
    if not sampling["temperature"]:  # sampling does not affect the prompt's scores
        body["logprob_start_len"] = 0
    replies = server.until_ok("/generate", body)
    assert all(len(reply["meta_info"]["output_token_logprobs"]) == 24 for reply in replies)
    # JSON carries the shortest decimal that gives each float back, so equal means equal bits.
    return [
        {key: value for key, value in reply["meta_info"].items() if key.endswith("logprobs")}
        for reply in replies
    ]


def compare_logprobs(checkouts, folders):
    """Print a verdict for each model and way of sampling. Return True if nothing differs."""
    verdicts = {}
    for name, folder in folders.items():
        results = []
        for checkout in checkouts:
            with start(checkout, folder) as server:
                server.wait_port()
                results.append([tokens_and_logprobs(server, way) for way in SAMPLING.values()])
        verdicts[name] = [ours == theirs for ours, theirs in zip(*results, strict=True)]
    words = {True: "same", False: "DIFFERENT"}
    rows = [[name, *map(words.get, row)] for name, row in verdicts.items()]
    print_table(["Log-probabilities, to the bit", *SAMPLING], rows)
    return all(map(all, verdicts.values()))


def cold_start(checkout, folder):
    """Return the seconds from exec to the first token, with the weights evicted."""
    if not evict(list(folder.glob("*.safetensors"))):
        print("Warning: the weights stayed in the page cache.", file=sys.stderr)
    with start(checkout, folder) as server:
        server.wait_port()
        server.until_ok("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 1}})
        return server.elapsed()


def compare_speed(checkouts, folder, rounds, tokens):
    runs = defaultdict(lambda: ([], []))
    for checkout in checkouts:  # so that neither pays for compiling or reading its own code
        cold_start(checkout, folder)
    for side in latin_square((0, 1), rounds):
        runs["Exec to first token, s"][side].append(cold_start(checkouts[side], folder))
    with ExitStack() as stack:
        endpoints = []
        for checkout in checkouts:
            server = stack.enter_context(start(checkout, folder))
            server.wait_settled()
            endpoints.append(Endpoint(f"http://127.0.0.1:{server.port}", tokens))
            endpoints[-1].stream([1], 1)
        for side in latin_square((0, 1), rounds):
            runs["Tokens/s, 1 stream"][side].append(endpoints[side].one())
        for side in latin_square((0, 1), rounds):
            runs["Tokens/s, 8 streams"][side].append(endpoints[side].eight())
    rows = []
    for measure, (ours, theirs) in runs.items():
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        medians = statistics.median(ours), statistics.median(theirs), ratio(ours, theirs)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([measure, *(f"{median:.2f}" for median in medians), spread])
    print(machine())
    print_table([f"Median of {rounds}", "This", "Other", "This / other", "Range"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--model", default="smollm2", help="a benchmark model, or a folder")
    parser.add_argument("--only", choices=["logprobs", "speed"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=96, help="in each stream")
    args = parser.parse_args()
    checkouts = THIS, args.other.resolve()
    for checkout in checkouts:
        if not any(checkout.glob("server/platforms/cpu/*.so")):
            parser.error(f"{checkout} has no built kernels. Run `make .venv/.built` there.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    folder, is_same = model_folder(args.model), True
    if args.only != "speed":
        with tempfile.TemporaryDirectory() as scratch:
            folders = {args.model: folder} | save_tiny_models(Path(scratch))
            is_same = compare_logprobs(checkouts, folders)
    if args.only != "logprobs":
        compare_speed(checkouts, folder, args.rounds, args.tokens)
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
