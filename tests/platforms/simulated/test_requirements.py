"""A machine that lacks something is refused at once, with the remedy."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from server.errors import LaunchError
from server.platforms import cuda
from server.platforms.cuda import requirements
from server.platforms.device import DeviceOptions, open_device
from tests.simulator import Simulator


def open_gpu(backend="triton", **options):
    return open_device("cuda", DeviceOptions(backend, **options))


def test_a_t4_is_told_which_backend_to_use():
    with Simulator(capability=(7, 5)):
        with pytest.raises(LaunchError, match=r"capability 7\.5.*--attention-backend torch_native"):
            open_gpu()
        assert open_gpu("torch_native").recorder() is None


def test_a_gpu_that_torch_was_not_built_for():
    with Simulator(capability=(7, 0)), pytest.raises(LaunchError, match="older than torch"):
        open_gpu("torch_native")


def test_a_gpu_that_is_newer_than_the_build_needs_its_ptx():
    targets = ["sm_80", "sm_90"]
    with Simulator(capability=(12, 0)), patch("torch.cuda.get_arch_list", lambda: targets):
        with pytest.raises(LaunchError, match=r"12\.0, which is newer .* a later CUDA"):
            open_gpu()
        targets.append("compute_90")
        open_gpu()


def test_sdpa_is_kept_from_cudnn(simulator):
    torch.backends.cuda.enable_cudnn_sdp(True)
    open_gpu("torch_native")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_ranks_other_threads_use_its_gpu():
    with Simulator(devices=2):
        device = open_gpu(base_gpu_id=1)
        with ThreadPoolExecutor(1, initializer=device.enter_thread) as pool:
            assert pool.submit(lambda: torch.ones(1, device="cuda").device).result().index == 1


def test_each_node_counts_its_own_gpus():
    with Simulator(devices=3):
        assert open_gpu(base_gpu_id=1, rank=3, tp_size=4, nnodes=2).torch_device.index == 2


def test_too_few_gpus():
    with Simulator(devices=2):
        assert open_gpu(base_gpu_id=1).torch_device.index == 1
        with pytest.raises(LaunchError, match=r"call for 3 GPUs, and torch .* sees 2"):
            open_gpu(base_gpu_id=1, tp_size=2)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12040). Please update",
            r"too old \(found version 12040\)\. torch .* CUDA 13\.0\. Update the driver to 580",
        ),
        ("CUDA error: uncorrectable ECC error encountered\nSearch for", "encountered. Check the"),
    ],
)
def test_cuda_cannot_start(simulator, error, message):
    def fail(device):
        raise RuntimeError(error)

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(LaunchError, match=message):
        monkeypatch.setattr(torch.cuda, "set_device", fail)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        open_gpu()


def test_without_triton(simulator, monkeypatch):
    monkeypatch.setattr(requirements, "find_spec", lambda name: None)
    with pytest.raises(LaunchError, match="needs the triton package"):
        open_gpu()
    open_gpu("torch_native")


def test_auto_wants_a_driver_a_visible_gpu_and_a_cuda_build(monkeypatch):
    def is_present(files, visible="0"):
        with monkeypatch.context() as scoped:
            scoped.setenv("CUDA_VISIBLE_DEVICES", visible)
            path = SimpleNamespace(**vars(os.path) | {"exists": lambda p: p.endswith(files)})
            scoped.setattr(cuda, "os", SimpleNamespace(path=path, environ=os.environ))
            return cuda.is_present()

    both = "nvidiactl", "libtorch_cuda.so"
    assert is_present(both)
    assert not any([is_present(both, ""), is_present(both[:1]), is_present(both[1:])])
