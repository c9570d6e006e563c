"""Times exec to the first token with the weights evicted, beside the bare read and the peers.

Every server gets the same prompt at /v1/completions, as soon as its port accepts. For a 4-bit
variant, such as qwen3-1.7b-awq, llama.cpp loads Q4_0, and ours in bfloat16 replaces transformers.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import bare_read
from benchmarks.checkpoints import HOME
from benchmarks.harness import (
    Process,
    first_line,
    latin_square,
    machine,
    print_table,
    ratio,
    stolen_seconds,
)
from benchmarks.page_cache import evict, throttled
from benchmarks.programs import PrivateCopy, copy_launch_server
from benchmarks.quantized import base_of, gguf_for, model_folder

RESULTS_VERSION = 2
# A host that has reclaimed a virtual machine's free memory takes CPU time to give it back. A run
# is undisturbed if the host took less than this share of its time.
MAX_STOLEN = 0.05
MODE = "--startup-weight-load-mode"
OURS = {
    "serial": [MODE, "serial"],
    "serial+prefetch": [MODE, "serial", "--weight-loader-prefetch-checkpoints"],
    "overlap": [MODE, "overlap"],
    "stream": [MODE, "stream"],
    "default": [],
    "bf16": [],  # the model that a 4-bit one is a variant of
    "tp2": ["--tp-size", "2"],
}
LLAMA_CPP = {
    "llama.cpp": [],
    "llama.cpp-tuned": ["--no-warmup", "--fit", "off"],  # skips work that one token does not need
}
DEFAULTS = ["read", "serial", "serial+prefetch", "overlap", "default", "transformers", *LLAMA_CPP]
BASELINES = ["read", *LLAMA_CPP]


@dataclass
class ColdStart:
    """Starts one contender at a time, always under the same conditions."""

    model: str
    prompt_tokens: int = 1
    enter_cgroup: object = None  # a function that throttles the reads of its caller
    copies: dict = field(default_factory=dict)  # the private copy that each contender runs from

    def run(self, name):
        folder = model_folder((base_of(self.model) or self.model) if name == "bf16" else self.model)
        files = [gguf_for(self.model)] if name in LLAMA_CPP else list(folder.glob("*.safetensors"))
        if name in self.copies and not evict(self.copies[name].files()):
            raise RuntimeError(f"the files in {self.copies[name].folder} stayed in the page cache")
        evicted, stolen = evict(files), stolen_seconds()
        result = self._time(name, folder, files)
        return result | {"evicted": evicted, "stolen_s": stolen_seconds() - stolen}

    def _time(self, name, folder, files):
        if name == "read":
            seconds, _ = first_line([bare_read.__file__, *files], self.enter_cgroup)
            return {"seconds": float(seconds)}
        command = [*self._command(name, folder, files), "--host", "127.0.0.1"]
        return self._first_token(name, command, folder)

    def _command(self, name, folder, files):
        if name == "transformers":
            return [Path(sys.executable).with_name("transformers"), "serve", folder.resolve()]
        copy = self.copies.get(name)
        if name in LLAMA_CPP:
            program = copy.executable if copy else "llama-server"
            return [program, "--model", files[0], "--ctx-size", 4096, *LLAMA_CPP[name]]
        python = copy.executable if copy else sys.executable
        return [python, "-m", "launcher", folder.resolve(), "--device", "cpu", *OURS[name]]

    def _first_token(self, name, command, folder):
        copy = self.copies.get(name)
        # `python -m` looks in the working directory first, so a copy must not run in the checkout.
        options = {"env": copy.environment, "cwd": copy.folder} if copy else {}
        with Process(command, before_exec=self.enter_cgroup, **options) as server:
            result = {"port_s": server.wait_port()}
            if name in OURS:
                server.until_ok("/livez")
                result["probe_s"] = server.elapsed()
            body = {"model": str(folder.resolve()), "prompt": "a" + " a" * (self.prompt_tokens - 1)}
            reply = server.until_ok("/v1/completions", body | {"max_tokens": 1, "temperature": 0})
            result["seconds"] = server.elapsed()
            counts = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
            assert counts == (self.prompt_tokens, 1), reply
            if copy:
                copy.check_mappings(server.mapped_files())
            if name in OURS:
                timeline = server.until_ok("/startup")
                result |= {"mode": timeline["mode"], "phases": timeline["phases"]}
        return result


def measure(start, names, rounds):
    """Return each contender's median run, with the times of all its rounds."""
    first_of_ours = next((name for name in names if name in OURS), None)
    for name in names:  # an unmeasured run compiles bytecode and kernels, and caches the programs
        if name == first_of_ours or name not in (*OURS, "read"):
            start.run(name)
    runs = {name: [] for name in names}
    for name in latin_square(names, rounds):
        runs[name].append(start.run(name))
    return {name: summarize(runs[name]) for name in names}


def summarize(runs):
    summary = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2].copy()
    for key in {"port_s", "probe_s"} & summary.keys():
        summary[key] = statistics.median(run[key] for run in runs)
    summary["rounds"] = [run["seconds"] for run in runs]
    summary["undisturbed"] = [
        r["seconds"] for r in runs if r["stolen_s"] < MAX_STOLEN * r["seconds"]
    ]
    summary["evicted"] = all(run["evicted"] for run in runs)
    return summary


def describe_undisturbed(result):
    if not (times := result["undisturbed"]):
        return ""
    return f"{statistics.median(times):.2f} s in {len(times)} of {len(result['rounds'])}"


def report(model, results):
    baselines = [name for name in BASELINES if name in results]
    rows = [
        [
            name + ("" if result["evicted"] else " (weights stayed cached)"),
            f"{result['seconds']:.2f} s",
            f"{min(result['rounds']):.2f} to {max(result['rounds']):.2f}",
            describe_undisturbed(result),
            *(f"{ratio(result['rounds'], results[base]['rounds']):.2f}" for base in baselines),
            *(f"{result[key]:.2f} s" if key in result else "" for key in ("port_s", "probe_s")),
        ]
        for name, result in results.items()
    ]
    ratios = [f"over {name}" for name in baselines]
    print_table([model, "first token", "range", "undisturbed", *ratios, "port", "probes"], rows)
    for what, before, after in [
        ("Prefetch gains", "serial", "serial+prefetch"),
        ("Overlap adds", "serial+prefetch", "overlap"),
        ("The default mode adds", "overlap", "default"),
    ]:
        if before in results and after in results:
            print(f"{what} {results[before]['seconds'] - results[after]['seconds']:.2f} s")


def copy_programs(folder, names):
    """Return the private copy of each contender's program."""
    copies = {}
    if OURS.keys() & names:
        copy = copy_launch_server(folder / "launch-server", with_torch="tp2" in names)
        copies |= dict.fromkeys(OURS, copy)
    if LLAMA_CPP.keys() & names:
        copy = PrivateCopy(folder / "llama.cpp", shutil.which("llama-server"))
        copies |= dict.fromkeys(LLAMA_CPP, copy)
    os.sync()  # once is much quicker than an fsync for each file
    return copies


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2", "qwen3-1.7b"])
    parser.add_argument("--run", nargs="+", choices=sorted({*DEFAULTS, *OURS}), default=DEFAULTS)
    parser.add_argument("--rounds", type=int, help="default: one for each contender")
    parser.add_argument("--throttle", type=float, metavar="MB_PER_S", help="needs root")
    parser.add_argument("--prompt-tokens", type=int, default=1)
    parser.add_argument(
        "--evict-programs",
        action="store_true",
        help="also evict each server's code and libraries, as on a new node",
    )
    parser.add_argument("--json", type=Path, help="where to save the results, for the chart")
    args = parser.parse_args()
    if LLAMA_CPP.keys() & args.run and not shutil.which("llama-server"):
        print("llama-server is not on the PATH, so llama.cpp is left out.")
        args.run = [name for name in args.run if name not in LLAMA_CPP]
    if args.evict_programs and "transformers" in args.run:
        print("The files of transformers are not copied, so it is left out.")
        args.run = [name for name in args.run if name != "transformers"]
    return args


def main():
    args, results = parse_arguments(), {}
    print(machine())
    with ExitStack() as stack:
        copies, enter_cgroup = {}, None
        HOME.mkdir(parents=True, exist_ok=True)
        if args.evict_programs:  # /tmp may be a tmpfs, whose files cannot be evicted
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=HOME))
            copies = copy_programs(Path(scratch), args.run)
        if args.throttle:
            folder = model_folder(args.models[0])
            enter_cgroup = stack.enter_context(throttled(folder, int(args.throttle * 1e6)))
        for model in args.models:
            replacements = {"transformers": "bf16"} if base_of(model) else {}
            names = list(dict.fromkeys(replacements.get(name, name) for name in args.run))
            start = ColdStart(model, args.prompt_tokens, enter_cgroup, copies)
            print()
            results[model] = measure(start, names, args.rounds or len(names))
            report(model, results[model])
    if args.json:
        saved = {"format_version": RESULTS_VERSION, "machine": machine(), "models": results}
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(saved | {"programs_evicted": args.evict_programs}))


if __name__ == "__main__":
    main()
