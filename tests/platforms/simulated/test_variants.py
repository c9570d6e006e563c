"""Every kernel is loaded before the server is ready, and `--cuda-arch` finds the same ones."""

import os

import pytest
from msgspec.structs import replace

from launcher.checkpoint.plan import LoraCapacity
from launcher.loading.compile_only import find_kernels
from server.errors import LaunchError
from server.platforms.cuda import launch
from server.platforms.cuda.kernel_cache import Binary, KernelCache
from server.platforms.cuda.kernels import ROW_RANGES
from server.platforms.cuda.triton_kernels import TritonKernels
from tests.simulator import CUDA, Simulator
from tests.support import adapters, engine
from tests.support.editing import to_fp8, to_pickle
from tests.support.int4 import Scheme, to_int4
from tests.support.models import copy_checkpoint, save_model, tiny_hybrid, tiny_model, tiny_moe
from tests.support.pooling import save_classifier
from tests.support.process import run_command
from tests.support.speculation import ReferenceMtp, eager_core

pytestmark = pytest.mark.usefixtures("inference_mode")
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
CONFIG = CUDA | {"cuda_graph_max_bs": 2, "chunked_prefill_size": 512}


def find_variants(*arguments):
    return find_kernels(*arguments).variants


def checkpoint(folder, kind):
    build = tiny_hybrid if "hybrid" in kind else tiny_model
    save_model(model := tiny_moe("qwen3_moe") if "experts" in kind else build(), folder)
    if "4-bit" in kind:
        to_int4(folder, Scheme("awq", 16))
    if "fp8" in kind:
        to_fp8(folder, "compressed-tensors", "channel")
    if "mtp" in kind:
        ReferenceMtp(model).save(folder)
    return engine.plan_for(folder, speculative_algorithm="NEXTN" if "mtp" in kind else None)


def assorted_requests(adapter=0):
    """Yield lists of requests whose steps fall in every row range, alone and mixed with decodes."""
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "repetition_penalty": 1.1}
    for lengths in ([1], [2, 3], [ROW_RANGES[0] + 1], [1, 1, 70], [5, ROW_RANGES[-1] + 3]):
        requests = [
            engine.request(id, [len(lengths) + id] * length, 2, 0, max_new_tokens=3, **sampling)
            for id, length in enumerate(lengths)
        ]
        yield [replace(request, adapter=adapter) for request in requests]
    yield [engine.request(0, [7], max_new_tokens=2)]


@pytest.mark.parametrize(
    ("kind", "arch"),
    [
        pytest.param("dense", 90, marks=SLOW),
        ("4-bit experts", 90),
        pytest.param("fp8 experts", 80, marks=SLOW),
        pytest.param("fp8", 89, marks=SLOW),
        pytest.param("hybrid mtp", 90, marks=SLOW),
    ],
)
def test_no_kernel_is_loaded_after_ready(tmp_path, kind, arch):
    plan, config = checkpoint(tmp_path, kind), CONFIG | {"draft_tokens": 3 * ("mtp" in kind)}
    offline = find_variants(plan, replace(engine.CONFIG, **config), None, arch)
    with Simulator(capability=divmod(arch, 10)) as gpu:
        loaded = engine.load(plan, **config)
        assert gpu.variants == set(offline)
        for requests in assorted_requests():
            engine.run(eager_core(loaded) if "mtp" in kind else engine.core_for(loaded), requests)
        assert gpu.variants == set(offline)


@SLOW
def test_nor_for_an_adapter_without_graphs(tiny, tiny_folder, tmp_path):
    tuned = {"head": adapters.tune(tiny, tmp_path, **adapters.RECIPES["head"])}
    config, plan = CONFIG | {"cuda_graph_max_bs": 0}, engine.plan_for(tiny_folder)
    capacity = LoraCapacity(3, 16, ("q_proj", "k_proj", "o_proj", "down_proj", "lm_head"))
    with Simulator() as gpu:
        engine.load(plan, lora=capacity, **config)
    assert gpu.variants == set(find_variants(plan, replace(engine.CONFIG, **config), capacity, 90))
    with Simulator() as gpu:
        loaded = adapters.load(tiny_folder, tuned, **config)
        gpu.variants.clear()
        loaded.capture()
        at_ready = set(gpu.variants)
        for requests in assorted_requests(adapter=1):
            adapters.generate(loaded, requests, chunked_prefill_size=512)
        assert gpu.variants == at_ready


def test_the_canary_passes_a_classifier_with_one_label(simulator, tmp_path):
    save_classifier(tmp_path)
    engine.load(engine.plan_for(tmp_path), **CONFIG)


@pytest.mark.parametrize("head", ["tokens", "score"])
def test_the_canary_fails_a_kernel_that_is_wrong_only_with_many_rows(
    simulator, tiny_folder, tmp_path, monkeypatch, head
):
    if head == "score":
        save_classifier(tmp_path)
    plan = engine.plan_for(tmp_path if head == "score" else tiny_folder)

    def matmul(kernels, x, blocks, bias, correct=TritonKernels.matmul):
        return correct(kernels, x.flip(1) if len(x) > ROW_RANGES[-1] else x, blocks, bias)

    monkeypatch.setattr(TritonKernels, "matmul", matmul)
    with pytest.raises(LaunchError, match=r"a step of \d+ tokens gives other logits"):
        engine.load(plan, **CONFIG)


@pytest.mark.parametrize(
    ("kind", "archs"),
    [
        pytest.param("dense", [90], marks=SLOW),
        *(
            pytest.param(kind, [80, 89, 90], marks=[EXHAUSTIVE, pytest.mark.timeout(900)])
            for kind in ("experts", "hybrid", "4-bit")
        ),
    ],
)
def test_a_process_with_no_compiler_finds_what_cuda_arch_compiled(tmp_path, kind, archs):
    plan = checkpoint(folder := tmp_path / "model", kind)
    flags = folder, "--warm-cache", "--cache-dir", tmp_path / "cache", "--cuda-arch", *archs
    environment = {"TRITON_CACHE_DIR": str(tmp_path / "kernels"), "PATH": os.devnull}
    first = run_command(*flags, env=environment, timeout=800)
    assert first.returncode == 0, first.stderr
    for arch in archs:
        with Simulator(capability=divmod(arch, 10)) as gpu:
            engine.load(plan, **CONFIG)
        cache = KernelCache(str(tmp_path / "kernels"), arch)
        assert gpu.variants and all(cache.get(variant.cache_key) for variant in gpu.variants)
        compiler = find_kernels(plan, replace(engine.CONFIG, **CONFIG), None, arch)
        assert "compiled 0 of" in compiler.fill_cache(environment)


def test_what_was_missing_is_saved_and_a_start_says_if_it_compiled(
    tiny_folder, tmp_path, monkeypatch
):
    binary = Binary("kernel", b"code", 32, 0)
    monkeypatch.setattr(
        launch, "compile_missing", lambda missing, _: dict.fromkeys(missing, binary)
    )
    plan, environment = engine.plan_for(tiny_folder), {"TRITON_CACHE_DIR": str(tmp_path)}
    compiler = find_kernels(plan, replace(engine.CONFIG, **CONFIG), None, 90)
    count = len(compiler.variants)
    assert f"compiled {count} of {count} kernels" in compiler.fill_cache(environment)
    assert f"compiled 0 of {count} kernels" in compiler.fill_cache(environment)
    with Simulator(), monkeypatch.context() as scoped:
        assert engine.allocate(plan, **CONFIG).capture() == (0, 0)
        scoped.setattr(launch, "load_variants", len)
        compiled = engine.allocate(plan, **CONFIG | {"cuda_graph_max_bs": 0}).capture()
    assert compiled.kernels == count and compiled.seconds > 0


def test_each_ranks_share_has_its_kernels(tiny_folder):
    def keys(tp_size):
        config = replace(engine.CONFIG, **CONFIG, tp_size=tp_size)
        variants = find_variants(engine.plan_for(tiny_folder, tp_size=tp_size), config, None, 90)
        return {variant.cache_key for variant in variants}

    assert keys(1) & keys(2) and keys(2) - keys(1)


@SLOW
def test_a_pickle_is_refused_with_the_way_around(tiny_folder, tmp_path):
    to_pickle(folder := copy_checkpoint(tiny_folder, tmp_path / "model"))
    result = run_command(folder, "--warm-cache", "--cuda-arch", 90, "--cache-dir", tmp_path)
    assert result.returncode == 1 and "--load-format dummy" in result.stderr
