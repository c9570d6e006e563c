"""Perplexity of a model in bf16, in 8 bits and in 4 bits, measured through the server.

    python -m benchmarks.perplexity [--model FOLDER_OR_NAME] [--text FILE] [server flags]

The compressed-tensors library makes the FP8, INT8 and NVFP4 checkpoints, with no calibration.
The INT4 ones are rounded to the nearest, so they show each format and not its usual algorithm.
"""

import argparse
import math
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.quantized import VARIANTS, save_variant
from launcher.checkpoint.resolve import resolve
from launcher.settings.fields import Settings
from launcher.settings.groups import DEFAULT_MODEL
from launcher.tasks.progress import Progress
from launcher.wiring import checkpoint_options
from tests.support.library_fp8 import SCHEMES, save_fp8
from tests.support.process import ServerProcess

WINDOW = 512
FORMATS = [*SCHEMES, *VARIANTS]
# Prose that every Python installation has: sections of its language reference.
TOPICS = ("objects", "naming", "exceptions", "calls", "comparisons", "assignment", "function")


def perplexity(folder: Path, text: str, tokens: int, flags: list[str]) -> tuple[float, int]:
    """Over windows that do not overlap. Also gives how many tokens were scored."""
    logprobs = []
    with ServerProcess(folder, "--dtype", "bfloat16", *flags) as server:
        http = server.wait_settled().http
        ids = http.post("/tokenize", json={"prompt": text}).json()["tokens"][:tokens]
        for start in range(0, len(ids), WINDOW):
            request = {
                "input_ids": ids[start : start + WINDOW],
                "sampling_params": {"max_new_tokens": 0},
                "return_logprob": True,
                "logprob_start_len": 0,
            }
            reply = http.post("/generate", json=request).raise_for_status().json()
            scored = reply["meta_info"]["input_token_logprobs"]
            logprobs += [logprob for logprob, *_ in scored if logprob is not None]
    return math.exp(-sum(logprobs) / len(logprobs)), len(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="an unquantized model")
    parser.add_argument("--text", type=Path, help="Python's language reference if not given")
    parser.add_argument("--tokens", type=int, default=8 * WINDOW, help="how much of it to score")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args, flags = parser.parse_known_args()
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(map(topics.get, TOPICS))

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = resolve(checkpoint_options(Settings(model_path=args.model, cache_dir=scratch)))
        checkpoint.weights.download(Progress())
        baseline, count = perplexity(checkpoint.folder, text, args.tokens, flags)
        print(f"{args.model}, {count} tokens scored\n")
        print(f"| Weights | Perplexity | Change |\n|---|---|---|\n| bf16 | {baseline:.2f} | |")
        for kind in args.formats:
            label, save = (
                (f"FP8, per {kind}", save_fp8) if kind in SCHEMES else (kind, save_variant)
            )
            save(checkpoint.folder, folder := Path(scratch, kind), kind)
            value, _ = perplexity(folder, text, args.tokens, flags)
            print(f"| {label} | {value:.2f} | {value / baseline - 1:+.1%} |", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
