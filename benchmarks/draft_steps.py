"""What each method of speculation gains or costs, with the engines taking turns step by step.

A machine that drifts hides a cost of a few percent from whole requests, but not from this. It
times the steps after the prefill, in one process and without HTTP.

With --mtp it runs a Qwen3.5 of random weights. Its MTP layer is then almost never right, so the
figures are what that method costs at worst.
"""

import argparse
import time

from benchmarks.harness import machine, print_table
from benchmarks.quantized import model_folder
from benchmarks.speculation import WORKLOADS
from launcher import host
from launcher.checkpoint.resolve import resolve
from launcher.settings.device_defaults import apply_device_defaults
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options, rank_config
from launcher.worker.loaded_model import LoadedModel
from launcher.worker.stepper import make_core
from server.core.config import PAGE_SIZE
from server.core.protocol import Sampling, Submit
from server.engine.scheduler import Scheduler
from server.platforms.device import DeviceOptions, open_device

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class Contender:
    def __init__(self, device, **options):
        settings = apply_device_defaults(Settings(device="cpu", max_total_tokens=8192, **options))
        self.checkpoint = resolve(checkpoint_options(settings))
        plan, config = (
            self.checkpoint.weights.plan,
            rank_config(settings, host.available_memory(), 0),
        )
        loaded = LoadedModel(plan, config, device)
        loaded.capture()
        loaded.commit(plan, lambda done, total: None)
        scheduler = Scheduler(
            loaded.allocation.kv_tokens // PAGE_SIZE,
            max_running_requests=config.max_running_requests,
            chunked_prefill_size=config.chunked_prefill_size,
            prefix_cache=True,
            seed=0,
            state_slots=loaded.state_slots,
        )
        self.core = make_core(loaded, config, scheduler, loaded.runner)

    def start(self, prompts, sampling):
        """Run the prefill, untimed. A draft model prefills later, so its prefill is timed."""
        self.seconds, self.tokens = 0.0, [[] for _ in prompts]
        self.core.flush()
        for id, prompt in enumerate(prompts):
            self.core.scheduler.submit(Submit(id=id, prompt=prompt, sampling=sampling))
        while not all(self.tokens):
            self.step()
        self.seconds, self.untimed = 0.0, self.made

    @property
    def made(self):
        return sum(map(len, self.tokens))

    def step(self):
        began = time.perf_counter()
        outputs = self.core.step()
        self.seconds += time.perf_counter() - began
        for output in outputs:
            self.tokens[output.id].append(output.token)


def contenders(mtp):
    device = open_device("cpu", DeviceOptions("native"))
    if mtp:
        common = {"model_path": model_folder("qwen3.5-2b"), "load_format": "dummy"}
        methods = {"NEXTN": {"draft_model_idx": 0}}
    else:
        common = {"model_path": model_folder("smollm2-360m")}
        methods = {"NGRAM": {"speculative_algorithm": "NGRAM"}}
        methods["135M drafts"] = {"speculative_draft_model_path": model_folder("smollm2")}
    return {
        name: Contender(device, **common, **own) for name, own in ({"none": {}} | methods).items()
    }


def race(engines, prompts, sampling):
    """Generate with all the engines, and always step the one that has the fewest tokens."""
    for engine in engines:
        engine.start(prompts, sampling)
    while busy := [each for each in engines if each.core.scheduler.has_work]:
        min(busy, key=lambda each: each.made).step()
    assert all(each.tokens == engines[0].tokens for each in engines), "a draft changed the output"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mtp", action="store_true")
    parser.add_argument("--run", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160, help="the most in a reply")
    args = parser.parse_args()
    engines, rows = contenders(args.mtp), []
    plain, *drafting = engines.values()
    tokenizer = plain.checkpoint.load_tokenizer()
    for workload in args.run:
        texts, temperature = WORKLOADS[workload]
        ends = () if args.mtp else tuple(tokenizer.end_token_ids)
        sampling = Sampling(
            max_new_tokens=args.tokens,
            temperature=temperature,
            top_k=40,
            seed=1,
            stop_token_ids=ends,
        )
        totals = {each: [0, 0.0] for each in engines.values()}
        before = [each.core.stats().drafts for each in drafting]
        for turn in range(args.rounds):
            prompts = [tokenizer.encode(CHAT.format(text)) for text in texts(turn)]
            race(list(engines.values()), prompts, sampling)
            for each, total in totals.items():
                total[:] = total[0] + each.made - each.untimed, total[1] + each.seconds
        speeds = {each: tokens / seconds for each, (tokens, seconds) in totals.items()}
        rows.append([workload, f"{speeds[plain]:.1f}"])
        for each, old in zip(drafting, before, strict=True):
            new = each.core.stats().drafts
            accepted = f"{new.accepted - old.accepted} of {new.drafted - old.drafted}"
            rows[-1] += [f"{speeds[each] / speeds[plain]:.2f}", accepted]
    print(machine())
    names = [title for name in list(engines)[1:] for title in (name, "accepted")]
    print_table(["", "Tokens/s with none", *names], rows)


if __name__ == "__main__":
    main()
