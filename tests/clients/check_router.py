"""sglang-router in front of two replicas. `make test-router` runs it, with only loopback."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.support.ports import reserve_port
from tests.support.process import ServerProcess, wait_for
from tests.support.scripted import metrics

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def replicas(tiny_folder):
    with ExitStack() as stack:
        flags = tiny_folder, "--served-model-name", "tiny"
        servers = [stack.enter_context(ServerProcess(*flags)) for _ in range(2)]
        yield [server.wait_ready() for server in servers]


@pytest.fixture(scope="module")
def router(replicas):
    port = reserve_port()
    command = [
        *(os.environ["ROUTER_PYTHON"], "-m", "sglang_router.launch_router"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(reserve_port())),
        *("--policy", "power_of_two", "--worker-startup-check-interval", "1"),
        *("--worker-urls", *(replica.url for replica in replicas)),
    ]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=20, trust_env=False)

    def has_both_replicas():
        with suppress(httpx.TransportError):
            return [w["is_healthy"] for w in http.get("/workers").json()["workers"]] == [True] * 2

    with http, subprocess.Popen(command) as process:
        try:
            wait_for(has_both_replicas)
            yield http
        finally:
            process.kill()


def polls(replica):
    return replica.log.count("/get_load")


def test_each_protocol_passes_through(router, replicas):
    reply = router.post("/generate", json={"text": "Hi", "sampling_params": GREEDY})
    assert reply.is_success, reply.text
    assert reply.json()["output_ids"] == replicas[0].generate("Hi", **GREEDY)["output_ids"]
    messages = [{"role": "user", "content": "Hi"}]
    for path, body in {
        "chat/completions": {"messages": messages, "max_tokens": 2},
        "completions": {"prompt": "Hi", "max_tokens": 2},
        "responses": {"input": "Hi", "max_output_tokens": 2, "store": False},
    }.items():
        for stream in (False, True):
            reply = router.post(f"/v1/{path}", json=body | {"model": "tiny", "stream": stream})
            assert reply.is_success, reply.text


@pytest.mark.parametrize("index", [0, 1])
def test_requests_go_to_the_replica_with_less_load(router, replicas, index):
    """The load is sent past the router, which can therefore know of it only from /get_load."""
    busy, idle = replicas[index], replicas[1 - index]
    before = metrics(idle.http)["generation_tokens_total"]
    (rank,) = busy.ranks()
    with ThreadPoolExecutor() as pool:
        rank.suspend()
        try:
            pool.submit(busy.generate, "x" * 100)
            wait_for(lambda: metrics(busy.http)["requests_queued"])
            seen = polls(busy)
            wait_for(lambda: polls(busy) >= seen + 2)
            for _ in range(20):
                reply = router.post("/generate", json={"text": "Hi", "sampling_params": GREEDY})
                assert reply.is_success, reply.text
        finally:
            rank.resume()
    assert metrics(idle.http)["generation_tokens_total"] == before + 20 * 4
