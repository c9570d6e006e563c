"""Times exec to the first token for a long system prompt that an earlier process has served.

    python -m benchmarks.saved_prefix [MODEL] [--rounds N]

Each start gets a question that no process has seen. The weights and the saved prefixes are evicted
from the page cache first. llama.cpp restores a slot that it has saved, and then gets the request.
"""

import argparse
import random
import shutil
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.checkpoints import HOME
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table, ratio
from benchmarks.page_cache import evict
from benchmarks.quantized import gguf_for, model_folder

SYSTEM_TOKENS, QUESTION_TOKENS, SHORT_TOKENS = 2048, 20, 37
SHORT, SHORT_WITH_FLAG = f"{SHORT_TOKENS} tokens", f"{SHORT_TOKENS} tokens, with the flag"
SAVED, UNSAVED, LLAMA_CPP = "saved prefix", "no saved prefix", "llama.cpp, saved slot"
SLOT = {"filename": "slot.bin"}


def tokens(count, seed):
    return random.Random(seed).choices(range(1000, 30000), k=count)


@dataclass
class Starts:
    model: str
    store: Path

    def command(self, name):
        if name == LLAMA_CPP:
            flags = ["--ctx-size", 4096, "--parallel", 1, "--slot-save-path", self.store]
            return ["llama-server", "--model", gguf_for(self.model), *flags]
        flags = ["--prefix-cache-dir", self.store] if name in (SAVED, SHORT_WITH_FLAG) else []
        return [*LAUNCH_SERVER, model_folder(self.model), "--device", "cpu", *flags]

    def ask(self, server, name, question):
        """Return the number of cached tokens, and the first token with its log-probability."""
        prompt = tokens(SYSTEM_TOKENS, "system") + tokens(QUESTION_TOKENS, question)
        if name in (SHORT, SHORT_WITH_FLAG):
            prompt = tokens(SHORT_TOKENS, question)
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 1}
        reply = server.until_ok("/v1/completions", body)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]

    def serve_earlier(self, name):
        with Process([*self.command(name), "--host", "127.0.0.1"]) as server:
            server.wait_port()
            self.ask(server, name, "earlier")
            if name == LLAMA_CPP:
                server.until_ok("/slots/0?action=save", SLOT)
            server.child.terminate()
            server.child.wait()

    def run(self, name, question):
        command, folder = self.command(name), model_folder(self.model)
        weights = [gguf_for(self.model)] if name == LLAMA_CPP else folder.glob("*.safetensors")
        if not evict([*weights, *filter(Path.is_file, self.store.rglob("*"))]):
            raise RuntimeError("the files stayed in the page cache")
        with Process([*command, "--host", "127.0.0.1"]) as server:
            server.wait_port()
            if name == LLAMA_CPP:
                server.until_ok("/slots/0?action=restore", SLOT)
            cached, answer = self.ask(server, name, question)
            seconds = server.elapsed()
        assert cached == (SYSTEM_TOKENS if name in (SAVED, LLAMA_CPP) else 0), (name, cached)
        return seconds, answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="qwen3-1.7b")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip", nargs="+", default=[], choices=[UNSAVED, LLAMA_CPP])
    args = parser.parse_args()
    names = [
        SHORT,
        SHORT_WITH_FLAG,
        SAVED,
        UNSAVED,
        *[LLAMA_CPP] * bool(shutil.which("llama-server")),
    ]
    runs = {name: [] for name in names if name not in args.skip}
    print(machine())
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as store:  # /tmp may be a tmpfs
        starts = Starts(args.model, Path(store))
        for name in runs.keys() & {SAVED, LLAMA_CPP}:
            starts.serve_earlier(name)
        for name in latin_square(runs, args.rounds):
            runs[name].append(starts.run(name, question=len(runs[name])))
    times = {name: [seconds for seconds, _ in results] for name, results in runs.items()}
    rows = [
        [
            name,
            f"{statistics.median(seconds):.2f} s",
            f"{min(seconds):.2f} to {max(seconds):.2f}",
            f"{ratio(seconds, times[SHORT]):.2f}",
        ]
        for name, seconds in times.items()
    ]
    print_table([args.model, "first token", "range", f"over {SHORT}"], rows)
    if UNSAVED in runs:
        assert [run[1] for run in runs[SAVED]] == [run[1] for run in runs[UNSAVED]]
        print("The tokens and log-probabilities are the same with and without the saved prefix.")


if __name__ == "__main__":
    main()
