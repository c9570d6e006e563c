"""A rolling update on loopback, in which this file stands in for the kubelet and the Service."""

import itertools
import json
import signal
import sysconfig
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.manifests import arguments, container_of, find, pod_of, settings_of, variables
from tests.support.process import ServerProcess, wait_for
from tests.support.threads import repeating

DEPLOYMENT = find("Deployment")
CONTAINER = container_of(DEPLOYMENT)
CLIENTS = 3


class Pod(ServerProcess):
    """Run the manifest's container on loopback and the CPU, with folders for its volumes."""

    def __init__(self, model, volumes):
        mounts = {m["mountPath"]: str(volumes / m["name"]) for m in CONTAINER["volumeMounts"]}
        env = {name: mounts.get(value, value) for name, value in variables(CONTAINER).items()}
        (program,) = CONTAINER["command"]
        super().__init__(
            *arguments(CONTAINER),
            *("--model-path", model, "--device", "cpu", "--dtype", "float32"),
            *("--context-length", 4096, "--max-total-tokens", 8192),
            env=env | {"LAUNCH_SERVER_HOST": "127.0.0.1", "OMP_NUM_THREADS": "1"},
            command=[Path(sysconfig.get_path("scripts")) / program],
        )
        self.started = self.ready = False
        self.answers = []

    def passes(self, probe):
        try:
            return self.http.get(CONTAINER[probe]["httpGet"]["path"]).is_success
        except httpx.TransportError:
            return False

    def probe(self):
        self.started = self.started or self.passes("startupProbe")
        self.ready = self.started and self.passes("readinessProbe")


def terminate(pod, endpoints):
    """Delete the pod while a stream is open, and return that stream's last event."""
    delay = settings_of(DEPLOYMENT).shutdown_delay
    sampling = {"max_new_tokens": 300, "ignore_eos": True}
    request = {"text": "Hello", "sampling_params": sampling, "stream": True}
    with pod.http.stream("POST", "/generate", json=request) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        first = next(events)
        pod.process.send_signal(signal.SIGTERM)
        time.sleep(delay / 2)  # proxies learn of a deletion only after a delay
        endpoints.remove(pod)
        assert pod.passes("livenessProbe")
        *_, last, end = first, *events
    assert end == "[DONE]"
    return json.loads(last)


@pytest.mark.slow
def test_no_request_fails_while_one_server_replaces_another(tiny_folder, tmp_path):
    endpoints, turns = [], itertools.count()

    def kubelet():
        for pod in list(endpoints):
            pod.probe()
        time.sleep(CONTAINER["readinessProbe"]["periodSeconds"])

    def client():
        ready = [pod for pod in list(endpoints) if pod.ready]
        assert ready, "the Service has no ready pod"
        pod = ready[next(turns) % len(ready)]
        pod.answers.append(pod.generate("Hello", ignore_eos=True)["output_ids"])
        time.sleep(0.02)

    with ExitStack() as pods:
        old = pods.enter_context(Pod(tiny_folder, tmp_path))
        endpoints.append(old)
        old.wait_ready().probe()
        with repeating(kubelet, *[client] * CLIENTS):
            new = pods.enter_context(Pod(tiny_folder, tmp_path))
            endpoints.append(new)
            wait_for(lambda: new.startup() and new.ready)

            last = terminate(old, endpoints)
            assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 300}
            grace = pod_of(DEPLOYMENT)["terminationGracePeriodSeconds"]
            assert old.process.wait(grace) == 0, old.log
            so_far = len(new.answers)
            wait_for(lambda: len(new.answers) >= so_far + CLIENTS)

        assert old.answers
        assert len({tuple(answer) for answer in old.answers + new.answers}) == 1
        metrics = new.http.get("/metrics").text
        for metric in find("HorizontalPodAutoscaler")["spec"]["metrics"]:
            assert f"# TYPE {metric['pods']['metric']['name']} gauge" in metrics
