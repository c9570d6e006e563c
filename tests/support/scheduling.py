"""Drives a scheduler with random traffic, or with a stand-in for the model runner."""

import random
from types import SimpleNamespace

import torch

from server.engine.batch import RowResult
from server.engine.core import EngineCore
from server.engine.scheduler import Scheduler
from tests.support import engine


def random_request(rng, id):
    stem = rng.choice([[], list(range(20)), list(range(50)), list(range(100, 140))])
    prompt = stem + [rng.randrange(256) for _ in range(rng.randint(0 if stem else 1, 12))]
    return engine.request(
        id,
        prompt,
        prompt_logprobs_from=rng.choice([None, None, rng.randint(1, len(prompt))]),
        max_new_tokens=rng.randint(0, 30),
        temperature=rng.choice([0, 1]),
        top_p=rng.choice([1, 0.8]),
        repetition_penalty=rng.choice([1, 1.3]),
        frequency_penalty=rng.choice([0, 0, 0.7]),
        logit_bias=rng.choice([(), (), ((5, 3.0), (9, -2.0))]),
        min_new_tokens=rng.choice([0, 0, 6]),
        stop_token_ids=tuple(rng.sample(range(256), 8)),
        seed=id,
    )


def summary(outputs):
    return [(o.token, o.finish, o.logprobs, o.prompt_logprobs) for o in outputs]


@torch.inference_mode()
def check_random_traffic(plan, seed, asynchronous, **more_options):
    """Every request gets the bits that it would get alone."""
    rng = random.Random(seed)
    loaded = engine.load(plan, on=engine.cpu(asynchronous=asynchronous), max_total_tokens=112)
    options = {
        "max_running_requests": 6,
        "chunked_prefill_size": rng.choice([1, 7, 32]),
        "prefix_cache": seed != 5,
    }
    scheduler = engine.scheduler_for(loaded, **options, **more_options)
    core = engine.core_for(loaded, scheduler)
    requests = [random_request(rng, id) for id in range(30)]
    arriving, outputs, aborted = list(requests), {r.id: [] for r in requests}, set()
    for _ in range(5000):
        while arriving and rng.random() < 0.3:
            scheduler.submit(arriving.pop(0))
        if rng.random() < 0.02 and (id := rng.randrange(30)) < 30 - len(arriving):
            scheduler.remove(id)
            aborted.add(id)
        if rng.random() < 0.01:
            scheduler.flush()
        if scheduler.has_work:
            for output in core.step() or ():
                outputs[output.id].append(output)
        elif not arriving:
            break

    stats = scheduler.stats()
    assert (stats.running, stats.queued, stats.kv_tokens_used) == (0, 0, 0)
    assert stats.preemptions > 0
    assert (stats.prefix_hit_tokens > 0) == options["prefix_cache"]
    quiet = engine.load(plan)
    for request in requests:
        got, (alone,) = outputs[request.id], engine.generate(quiet, request)
        assert summary(got) == summary(alone)[: len(got) if request.id in aborted else None]
    return scheduler


class Script:
    """Stands in for the runner, and notes each batch and the size of each of its rows."""

    def __init__(self, pages=64, *, run_ahead=False, **options):
        defaults = {
            "max_running_requests": 8,
            "chunked_prefill_size": 32,
            "prefix_cache": True,
            "seed": 0,
        }
        self.scheduler = Scheduler(pages, **defaults | options)
        self.step = EngineCore(self.scheduler, self, run_ahead=run_ahead).step
        self.batches, self.steps = [], []

    def launch(self, batch):
        self.batches.append(batch)
        self.steps.append([len(row.tokens) for row in batch.rows])
        return [RowResult(token=7 if row.samples else None) for row in batch.rows]

    def sample(self, results, masks):
        return SimpleNamespace(wait=lambda: results)

    def run(self, *requests):
        outputs = []
        for request in requests:
            self.scheduler.submit(request)
        while self.scheduler.has_work:
            outputs += self.step() or ()
        return outputs
