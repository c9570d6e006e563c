"""The fault matrix: real processes, held inside each phase and then struck.

`make test` meets each fault and each phase. CI adds the faults that strike a server that is
serving or has two ranks, and `make test-slow` runs the rest of the pairs.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.gate import Gate, is_gone
from tests.support.models import copy_checkpoint
from tests.support.process import ServerProcess, wait_for
from tests.support.scripted import metrics

STARTING = ["resolve", "import", "allocate", "capture", "commit", "verify"]
PHASES = [*STARTING, "detach", "serving"]
# Rank 1 of two where there are collectives for rank 0 to be stuck in.
VICTIMS = [(phase, 0) for phase in PHASES] + [("allocate", 1), ("verify", 1), ("serving", 1)]
SHRINKS = [(phase, "stream") for phase in PHASES[1:-1]]
SHRINKS += [("commit", "overlap"), ("verify", "overlap")]
BODY = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 4}}


def tiers(cases, quick, slow=()):
    """Mark each case that is neither quick nor slow as exhaustive."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=marks.get(case, pytest.mark.exhaustive),
        )
        for case in cases
    ]


class Scene:
    """A server held in a phase, with a client waiting on it."""

    def __init__(self, server, gate, reply, weights):
        self.server, self.gate, self.reply, self.weights = server, gate, reply, weights
        self.ranks = server.ranks()

    def ends_with(self, status, *words):
        assert self.server.process.wait(20) == status, self.server.log
        assert all(map(is_gone, self.ranks))
        assert "Traceback" not in self.server.log
        assert all(word in self.server.log.splitlines()[-1] for word in words), self.server.log
        if self.reply is not None:
            response = self.reply.result()
            assert response.status_code == 503
            assert all(word in response.json()["error"]["message"] for word in words)


@pytest.fixture
def held(tiny_folder, tmp_path):
    @contextmanager
    def hold(phase, *flags, rank=0):
        folder = copy_checkpoint(tiny_folder, tmp_path / "model")
        gate = Gate(tmp_path, phase, rank)
        flags = (folder, "--tp-size", rank + 1, "--shutdown-timeout", 0.2, *flags)
        with (
            (folder / "model.safetensors").open("r+b"),  # so no lease makes a writer wait
            ThreadPoolExecutor() as pool,
            ServerProcess(*flags, env=gate.env) as server,
        ):
            if phase == "serving":
                server.wait_settled()
            else:
                gate.wait(server)
            wait_for(server.startup)
            reply = None
            if phase != "detach":  # which holds up no request
                reply = pool.submit(httpx.post, f"{server.url}/generate", json=BODY, timeout=60)
            gate.wait(server)
            wait_for(lambda: phase not in STARTING or is_waiting(server))
            assert (server.http.get("/readyz").status_code == 200) == (phase not in STARTING)
            yield Scene(server, gate, reply, folder / "model.safetensors")

    return hold


def is_waiting(server):
    return metrics(server.http)["requests_queued"] == 1


@pytest.mark.parametrize(
    ("phase", "rank"), tiers(VICTIMS, [("import", 0), ("verify", 1)], slow=[("serving", 0)])
)
def test_a_rank_is_killed(held, phase, rank):
    with held(phase, rank=rank) as scene:
        scene.ranks[rank].kill()
        during = "during" if phase == "resolve" else f"during {phase}"
        scene.ends_with(1, f"Rank {rank} was killed by SIGKILL {during}")


@pytest.mark.parametrize(
    ("phase", "rank"), tiers(VICTIMS, [("allocate", 0), ("serving", 0)], slow=[("serving", 1)])
)
def test_a_rank_freezes(held, phase, rank):
    with held(phase, rank=rank) as scene:
        scene.ranks[rank].suspend()
        wait_for(lambda: scene.ranks[rank].status() == "stopped")
        assert scene.server.http.get("/livez").status_code == 200
        scene.gate.skip_an_hour()
        timeout = "--startup-timeout" if phase in STARTING else "--watchdog-timeout"
        if phase not in STARTING:
            wait_for(lambda: scene.server.http.get("/livez").status_code == 503)
            assert scene.server.http.get("/readyz").status_code == 503
        during = "during" if phase == "resolve" else f"during {phase}"
        scene.ends_with(1, timeout, during, f"rank {rank} is stopped")


@pytest.mark.parametrize("phase", tiers(PHASES, ["capture"], slow=["serving"]))
def test_the_front_is_killed(held, phase):
    with held(phase) as scene:
        scene.ranks[0].suspend()  # so it cannot be the rank that notices
        scene.server.process.kill()
        wait_for(lambda: all(map(is_gone, scene.ranks)), 10)
        assert scene.reply is None or isinstance(scene.reply.exception(), httpx.TransportError)


@pytest.mark.parametrize("phase", tiers(PHASES, ["resolve", "commit", "detach"], slow=["serving"]))
def test_sigterm(held, phase):
    with held(phase) as scene:
        scene.server.process.send_signal(signal.SIGTERM)
        scene.ends_with(0)


@pytest.mark.parametrize(
    ("phase", "rank"),
    tiers([("commit", 0), ("commit", 1), ("verify", 0)], [("commit", 0)], slow=[("commit", 1)]),
)
def test_a_read_fails(held, phase, rank):
    with held(phase, "--startup-weight-load-mode", "overlap", rank=rank) as scene:
        scene.gate.fail_reads()
        scene.gate.open()
        scene.ends_with(1, "Rank ", f"during {phase}", "model.safetensors", "Input/output error")


@pytest.mark.parametrize(
    ("phase", "mode"), tiers(SHRINKS, [("verify", "stream"), ("commit", "overlap")])
)
def test_a_file_shrinks(held, phase, mode):
    with held(phase, "--startup-weight-load-mode", mode) as scene:
        os.truncate(scene.weights, 4096)
        scene.gate.open()
        scene.ends_with(1, "Rank 0", "during", "model.safetensors", "changed")


@pytest.mark.parametrize("tp_size", tiers([1, 2], [1], slow=[2]))
def test_a_write_to_a_mapped_file_stops_the_server_before_a_token_is_sent(
    tiny_folder, tmp_path, tp_size
):
    folder, gate = copy_checkpoint(tiny_folder, tmp_path / "model"), Gate(tmp_path, "serving")
    with (
        (folder / "model.safetensors").open("r+b", buffering=0) as file,  # so there is no lease
        ThreadPoolExecutor() as pool,
        ServerProcess(folder, "--tp", tp_size, env=gate.env) as server,
    ):
        wait_for(server.startup)
        body = BODY | {"sampling_params": {"max_new_tokens": 1}}
        reply = pool.submit(httpx.post, f"{server.url}/generate", json=body, timeout=60)
        gate.wait(server)  # held through the start, the request is ahead of `detach`
        scene = Scene(server, gate, reply, folder / "model.safetensors")
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
        gate.open()
        scene.ends_with(1, "model.safetensors changed")


@pytest.mark.parametrize("tp_size", tiers([1, 2], [1]))
def test_overlap_outlives_a_write_from_the_moment_that_it_is_ready(tiny_folder, tmp_path, tp_size):
    folder = copy_checkpoint(tiny_folder, tmp_path / "model")
    with ServerProcess(folder, "--startup-weight-load-mode", "overlap", "--tp", tp_size) as server:
        before = server.wait_ready(interval=0.02).generate([1, 2, 3])
        (folder / "model.safetensors").write_bytes(b"gone")
        assert server.wait_settled().generate([1, 2, 3])["output_ids"] == before["output_ids"]
