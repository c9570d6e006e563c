"""Each kind of checkpoint, through a window that frees every range as soon as it has been read."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from launcher.checkpoint.report import dry_run_report
from launcher.checkpoint.streaming import downloader
from launcher.tasks.progress import Progress
from tests.support import engine
from tests.support.editing import edit_config, to_fp8, to_mistral
from tests.support.int4 import Scheme, to_int4
from tests.support.models import save_model, tiny_hybrid, tiny_model, tiny_moe
from tests.support.pooling import write_modules

TOKENS = list(range(20))
ACT_ORDER = partial(to_int4, scheme=Scheme("gptq", act_order=True))
EXPERTS = partial(tiny_moe, "qwen3_moe", moe_intermediate_size=32)
SLOW = partial(pytest.param, marks=pytest.mark.slow)


def unmentioned_act_order(folder):
    ACT_ORDER(folder)
    edit_config(folder, quantization_config=Scheme("gptq").config())


def load_as_it_arrives(snapshot, **options):
    opened, progress = snapshot.weights.open_stream(readers=1, window=1), Progress()
    with ThreadPoolExecutor() as pool:
        pool.submit(opened.download, progress)
        try:
            stream = opened.downloader.result().plan
            return engine.load(replace(snapshot.weights.plan, stream=stream), **options)
        finally:
            progress.cancelled.set()


@pytest.mark.parametrize(
    ("build", "convert", "dequantize"),
    [
        (tiny_model, ACT_ORDER, True),
        (tiny_model, unmentioned_act_order, False),
        (tiny_model, partial(to_int4, scheme=Scheme("gptq")), False),
        SLOW(tiny_model, ACT_ORDER, False),
        SLOW(EXPERTS, partial(to_int4, scheme=Scheme("awq")), False),
        SLOW(EXPERTS, partial(to_fp8, style="fp8", strategy="tensor"), True),
        SLOW(partial(tiny_model, "mistral"), to_mistral, False),
        SLOW(tiny_hybrid, str, False),
    ],
)
def test_the_logits_are_those_of_the_folder(
    bucket, resolve, tmp_path, monkeypatch, build, convert, dequantize
):
    monkeypatch.setattr(downloader, "RANGE_BYTES", 8 << 10)
    convert(folder := save_model(build(), tmp_path / "model"))
    remote = load_as_it_arrives(resolve(bucket.upload(folder)), dequantize=dequantize)
    local = engine.load(resolve(folder).weights.plan, dequantize=dequantize)
    assert torch.equal(engine.forward(remote, TOKENS), engine.forward(local, TOKENS))


def test_it_reaches_a_gpu(bucket, resolve, folder, small_chunks, simulator):
    remote = load_as_it_arrives(resolve(bucket.upload(folder)), device="cuda", max_total_tokens=256)
    local = engine.load(resolve(folder).weights.plan, device="cuda", max_total_tokens=256)
    assert torch.equal(engine.forward(remote, TOKENS), engine.forward(local, TOKENS))


def test_an_embedder_brings_the_modules_in_its_subfolders(bucket, resolve, folder):
    write_modules(folder, Pooling={"pooling_mode": "mean"})
    assert "embed, mean pooling" in dry_run_report(resolve(bucket.upload(folder)))
