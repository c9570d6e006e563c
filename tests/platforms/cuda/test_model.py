"""The CUDA path against the CPU's float32, which is held to transformers.

Each test runs on a GPU and on the simulator, so the first GPU meets no test that has never run.
"""

import gc
import threading

import pytest
import torch

from benchmarks.checkpoints import HYBRID_SHAPES, generate, generate_hybrid
from benchmarks.harness import LAUNCH_SERVER, Process
from server.errors import LaunchError
from tests.simulator import Simulator, environment
from tests.support import engine
from tests.support.cuda_targets import NEEDS_GPU
from tests.support.editing import edit_config, to_fp8

pytestmark = pytest.mark.usefixtures("inference_mode")
CUDA = {"device": "cuda", "attention_backend": "triton", "max_total_tokens": 4096}
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", params=["simulated", pytest.param("real", marks=NEEDS_GPU)])
def is_real(request):
    return request.param == "real"


@pytest.fixture
def gpu(is_real, inference_mode):
    if is_real:
        yield
        gc.collect()  # frees the graphs now, and not during the next test's capture
    else:
        with Simulator():
            yield


def checkpoint(folder, is_real, experts=None):
    shape = (512, 3, 8, 2, 1024, 1024) if is_real else (64, 2, 2, 1, 64, 320)
    generate(folder, *shape, False, experts)
    if experts:
        edit_config(folder, use_sliding_window=True, sliding_window=100 if is_real else 5)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, is_real):
    return checkpoint(tmp_path_factory.mktemp("gpu") / "model", is_real)


@pytest.fixture
def assert_agrees(is_real):
    lengths = [1, 20, 300, 693, 17] if is_real else [1, 20, 3]

    def check(loaded, folder, tolerance):
        prompts = [range(i, i + length) for i, length in enumerate(lengths)]
        requests = [engine.request(i, p, max_new_tokens=3 + i) for i, p in enumerate(prompts)]
        plan = engine.plan_for(folder, dtype="float32")
        oracle = engine.load(plan, attention_backend="torch_native", max_total_tokens=1024)
        results = engine.generate(loaded, *requests, chunked_prefill_size=256 if is_real else 16)
        for request, outputs in zip(requests, results, strict=True):
            tokens = [output.token for output in outputs]
            rows = engine.forward(oracle, request.prompt + tokens)[len(request.prompt) - 1 : -1]
            expected = rows[torch.arange(len(tokens)), tokens].tolist()
            assert [o.logprobs.logprob for o in outputs] == pytest.approx(expected, abs=tolerance)

    return check


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        pytest.param("float32", {}, 2e-3, marks=SLOW),
        pytest.param("bfloat16", {}, 0.05, marks=SLOW),
        pytest.param("float16", {}, 0.01, marks=SLOW),
        pytest.param("bfloat16", {"cuda_graph_max_bs": 0}, 0.05, marks=SLOW),
        pytest.param("bfloat16", {"use_mmap": False}, 0.05, marks=SLOW),
        ("float16", {"attention_backend": "torch_native"}, 0.01),
        ("float32", {"offload_bytes": 30 << 20, "cuda_graph_max_bs": 2}, 2e-3),
    ],
    ids=str,
)
def test_logprobs(gpu, folder, assert_agrees, dtype, options, tolerance):
    loaded = engine.load(engine.plan_for(folder, dtype=dtype), **CUDA | options)
    assert_agrees(loaded, folder, tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"cuda_graph_max_bs": 2},
        pytest.param({"offload_bytes": 30 << 20}, marks=SLOW),
        pytest.param({"attention_backend": "torch_native"}, marks=SLOW),
    ],
    ids=str,
)
def test_experts_and_a_window(gpu, is_real, assert_agrees, tmp_path, options):
    folder = checkpoint(tmp_path / "model", is_real, (6, 2))
    loaded = engine.load(engine.plan_for(folder, dtype="float32"), **CUDA | options)
    assert_agrees(loaded, folder, 2e-3)


@SLOW
@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        ("bfloat16", {}, 0.1),
        ("float32", {"offload_bytes": 30 << 20}, 2e-3),
        ("float32", {"attention_backend": "torch_native"}, 2e-3),
    ],
    ids=str,
)
def test_a_hybrid(gpu, assert_agrees, tmp_path, dtype, options, tolerance):
    generate_hybrid(folder := tmp_path / "model", *HYBRID_SHAPES["tiny-qwen3.5"])
    loaded = engine.load(engine.plan_for(folder, dtype=dtype), **CUDA | options)
    assert_agrees(loaded, folder, tolerance)


@pytest.mark.parametrize("offload_bytes", [0, pytest.param(30 << 20, marks=SLOW)])
def test_commit_beside_capture_then_the_rest(gpu, folder, assert_agrees, offload_bytes):
    plan = engine.plan_for(folder, dtype="float32")
    loaded = engine.allocate(plan, **CUDA, cuda_graph_max_bs=4, offload_bytes=offload_bytes)
    commit = torch.inference_mode()(loaded.commit)
    thread = threading.Thread(target=commit, args=(plan, engine.ignore_progress))
    thread.start()
    loaded.capture(defer=True)
    thread.join()
    engine.verify(loaded)
    loaded.capture_next()
    assert loaded.deferred is None
    assert_agrees(loaded, folder, 2e-3)


def test_a_release_gives_the_memory_back(gpu, folder):
    def cycle():
        loaded = engine.load(engine.plan_for(folder), **CUDA, cuda_graph_max_bs=1)
        device, held = loaded._device, torch.cuda.memory_reserved()
        del loaded
        device.release_memory()
        return held, torch.cuda.memory_reserved()

    (held, left), (_, left_again) = cycle(), cycle()
    assert left_again <= left < held / 2


@SLOW
def test_a_rebound_weight_fails_identity_and_the_canary(gpu, folder):
    loaded = engine.load(engine.plan_for(folder), **CUDA)
    head = loaded.runner.model.head
    head.weight.blocks[0] = -head.weight.blocks[0]
    with pytest.raises(LaunchError, match=r"model\.head\.weight"):
        loaded.check_storage()
    with pytest.raises(LaunchError, match="gives other logits"):
        loaded.check_values()


@SLOW
@pytest.mark.parametrize("scaling", ["tensor", "channel", "block"])
def test_fp8(gpu, is_real, assert_agrees, tmp_path, scaling):
    folder = checkpoint(tmp_path / "fp8", is_real)
    to_fp8(folder, "compressed-tensors", scaling)
    loaded = engine.load(engine.plan_for(folder), require_quantization=True, **CUDA)
    assert_agrees(loaded, folder, 0.15)


@SLOW
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95},  # Qwen3's defaults
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},  # Qwen2.5's
        {"temperature": 0.6, "top_p": 0.9},  # Llama 3's
        {"temperature": 1, "min_p": 0.1, "frequency_penalty": 1, "logit_bias": ((3, 2.0),)},
    ],
    ids=str,
)
def test_sampling_draws_what_the_cpu_does(gpu, folder, sampling):
    plan, request = engine.plan_for(folder, dtype="float32"), engine.request
    tokens = [
        [o.token for o in engine.generate(loaded, request(0, range(200), seed=1, **sampling))[0]]
        for loaded in (engine.load(plan, max_total_tokens=1024), engine.load(plan, **CUDA))
    ]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(
    ("mode", "tp_size", "extra"),
    [
        ("stream", 1, "fp8 offload"),
        pytest.param("overlap", 1, "", marks=SLOW),
        pytest.param("serial", 1, "offload", marks=pytest.mark.exhaustive),
        pytest.param("stream", 2, "fp8", marks=pytest.mark.exhaustive),
        pytest.param("stream", 2, "fp8 experts", marks=SLOW),
        pytest.param(
            "overlap", 1, "interpreter", marks=[pytest.mark.exhaustive, pytest.mark.timeout(600)]
        ),
    ],
)
def test_a_server_updates_sleeps_and_wakes(is_real, tmp_path, mode, tp_size, extra):
    if is_real and (torch.cuda.device_count() < tp_size or "interpreter" in extra):
        pytest.skip("needs two GPUs, or none")
    folder = checkpoint(tmp_path / "model", is_real, (6, 2) if "experts" in extra else None)
    flags = ["--device", "cuda", "--tp-size", tp_size, "--startup-weight-load-mode", mode]
    flags += ["--admin-api-key", "key", "--max-total-tokens", 1024, "--max-running-requests", 4]
    flags += ["--cache-dir", tmp_path / "cache", *["--cpu-offload-gb", 1] * ("offload" in extra)]
    env = {} if is_real else environment()
    if "fp8" in extra:
        to_fp8(folder, "compressed-tensors", "channel")
    if "interpreter" in extra:
        flags += ["--dtype", "float32", "--cuda-graph-max-bs", 1]
        env["TRITON_INTERPRET"] = "1"
    body = {"input_ids": [1, 2, 3], "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
    admin = {"Authorization": "Bearer key"}
    with Process([*LAUNCH_SERVER, folder, *flags], env=env) as server:
        server.wait_settled()
        assert server.until_ok("/server_info")["device"] == "cuda"
        expected = server.until_ok("/generate", body)["output_ids"]
        server.until_ok("/update_weights_from_disk", {"model_path": str(folder)}, admin)
        assert server.until_ok("/generate", body)["output_ids"] == expected
        server.until_ok("/release_memory_occupation", {"tags": None}, admin)
        server.until_ok("/resume_memory_occupation", {"tags": None}, admin)
        assert server.until_ok("/generate", body)["output_ids"] == expected
