"""On the CPU, a request's every bit is its own: no batch, chunk, cache hit or thread changes it."""

import random

import pytest
import torch

from server.platforms.cpu.device import CpuDevice
from server.platforms.cpu.library import load_library
from server.platforms.device import DeviceOptions
from tests.support import engine
from tests.support.models import save_model, tiny_model

pytestmark = pytest.mark.usefixtures("inference_mode")


def load(plan, threads, *, asynchronous=False, **options):
    device = CpuDevice(DeviceOptions("native"), load_library(), threads)
    device.is_asynchronous = asynchronous
    return engine.load(plan, on=device, **options)


def bits(outputs):
    return [(output.token, output.logprobs) for output in outputs]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_alone_or_under_load(dtype, tmp_path):
    plan = engine.plan_for(save_model(tiny_model("qwen3").to(dtype), tmp_path))
    rng = random.Random(0)
    stem = rng.choices(range(256), k=600)
    requests = [
        engine.request(
            id,
            stem[: rng.choice([0, 7, 250, 600])] + rng.choices(range(256), k=rng.randint(1, 20)),
            logprobs=3,
            max_new_tokens=24,
            temperature=id % 2,
            top_p=0.9,
            seed=id,
        )
        for id in range(16)
    ]
    quiet = load(plan, 1, cuda_graph_max_bs=0)
    expected = [bits(*engine.generate(quiet, each, chunked_prefill_size=4096)) for each in requests]
    for asynchronous in (False, True):
        busy = load(plan, 3, asynchronous=asynchronous, mapped=True, max_total_tokens=704)
        scheduler = engine.scheduler_for(busy, chunked_prefill_size=37)
        assert [*map(bits, engine.generate(busy, *requests, scheduler=scheduler))] == expected
        assert scheduler.stats().preemptions > 0
        assert scheduler.stats().prefix_hit_tokens % 16 > 0
