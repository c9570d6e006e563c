"""Real servers that make one group."""

import os
import re
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.models import reference_logprobs
from tests.support.ports import reserve_port
from tests.support.process import STARTUP_POLL_SECONDS, ServerProcess, wait_for
from tests.support.scripted import metrics
from tests.support.serving import assert_server_matches

ROOT = Path(__file__).parents[2]
LONG = {"max_new_tokens": 4000, "temperature": 0, "ignore_eos": True}


class Group(ExitStack):
    """On exit it kills whatever is still running."""

    def __init__(self, nnodes=2, tp_size=None, host="127.0.0.1"):
        super().__init__()
        self.port, self._nnodes = reserve_port(), nnodes
        self._flags = ("--nnodes", nnodes, "--tp-size", tp_size or nnodes)
        self._flags += ("--dist-init-addr", f"{host}:{self.port}")

    def start(self, rank, *args, env=None, **options):
        env = dict(env or {})  # so that a node finds these sources from any directory
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(ROOT))))
        node = ServerProcess(*args, *self._flags, "--node-rank", rank, env=env, **options)
        return self.enter_context(node)

    def start_all(self, *args):
        """Returns them ready."""
        nodes = [self.start(rank, *args) for rank in range(self._nnodes)]
        return [node.wait_ready() for node in nodes]


def hub_variables(hub, folder):
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "0"}
    return variables | {"HF_TOKEN": "hf_nobody", "NO_PROXY": "127.0.0.1"}


def phases(report):
    return {phase["name"]: phase["state"] for phase in (report or {}).get("phases", ())}


def wait_for_phase(node, name, state="done"):
    wait_for(lambda: phases(node.startup()).get(name) == state, 120, STARTUP_POLL_SECONDS)


def assert_all_fail(nodes, cause, within=20):
    deadline = time.monotonic() + within
    for node in nodes:
        assert node.process.wait(deadline - time.monotonic()) == 1, node.log
        assert re.search(cause, node.log.strip().rpartition("\n")[2]), node.log


def begin_request(node, pool, **sampling):
    """A long one, which is running when this returns."""
    body = {"input_ids": [1, 2, 3], "sampling_params": LONG | sampling}
    reply = pool.submit(node.http.post, "/generate", json=body)
    wait_for(lambda: metrics(node.http)["requests_running"] == 1)
    return reply


def assert_is(model, node):
    assert_server_matches(node, lambda tokens: reference_logprobs(model, tokens))
