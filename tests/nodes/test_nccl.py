"""What a node logs about the network that NCCL chose."""

import os
from pathlib import Path

import pytest

from benchmarks.checkpoints import generate
from launcher.worker.nodes.nccl_log import report_network
from tests.support.cuda_targets import NEEDS_GPU
from tests.support.nodes import Group

PREFIX = "node-0:71:71 [0] NCCL INFO"


@pytest.fixture(autouse=True)
def no_nccl_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)


def report_for(log):
    with report_network() as report:
        assert os.environ["NCCL_DEBUG"] == "INFO"
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(log)
    assert not [name for name in os.environ if name.startswith("NCCL_")]
    return report


@pytest.mark.parametrize("network", ["IB", "AWS Libfabric"])
def test_a_fast_network_is_named(network):
    report = report_for(f"{PREFIX} NET/Socket : Using eth0\n{PREFIX} Using network {network}\n")
    assert report.notes == [f"NCCL connects the nodes over its {network} network"]
    assert report.warnings == []


def test_falling_back_to_tcp_is_a_warning():
    report = report_for(f"{PREFIX} NET/IB : No device found.\n{PREFIX} Using network Socket\n")
    (warning,) = report.warnings
    assert "over TCP" in warning


def test_a_log_that_names_no_network_is_not_an_error():
    assert report_for("").notes == ["NCCL did not say which network it uses"]


@pytest.mark.parametrize("name", ["NCCL_DEBUG", "NCCL_DEBUG_FILE"])
def test_the_users_log_settings_are_kept(name, monkeypatch):
    monkeypatch.setenv(name, "WARN")
    before = dict(os.environ)
    with report_network() as report:
        assert os.environ == before
    assert "NCCL_DEBUG=INFO" in report.notes[0]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_two_nodes_on_one_gpu_serve_and_warn_of_tcp_once(device, tmp_path):
    """NCCL lets two ranks share a GPU if NCCL_HOSTID says that they are on different hosts."""
    generate(folder := tmp_path / "model", 512, 2, 8, 2, 1024, 1024, False)
    flags = ("--device", device, "--max-total-tokens", 4096, "--max-running-requests", 2)
    with Group() as group:
        nodes = [
            group.start(rank, folder, *flags, env={"NCCL_HOSTID": f"n{rank}", "NCCL_NET": "Socket"})
            for rank in range(2)
        ]
        for node in nodes:
            assert node.wait_ready().log.count("NCCL connects the nodes over TCP") == 1, node.log
        assert len(nodes[0].generate([1, 2, 3], ignore_eos=True)["output_ids"]) == 8
