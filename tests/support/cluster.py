"""A release of the chart on run.sh's cluster, in a namespace of its own."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import httpx
import torch
import yaml

from charts.render import CHART
from tests.support import fake_hub
from tests.support.process import wait_for

NAME, KEY = "launch-server", "a-key-from-the-secret"
IMAGE = "localhost/launch-server"
LOOPBACK = "10.244.1.1"  # where pods reach our 127.0.0.1
PATIENCE = 300  # seconds, for anything that Kubernetes does
TINY = {"preset": "", "path": fake_hub.NAME}
PROMPT = (10, 20, 30)


def run(*command, stdin=None):
    result = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


class Release:
    """A release whose values override examples/cpu.yaml. Only restricted pods are admitted."""

    def __init__(self):
        # Anywhere else, kubectl would be talking to someone's real cluster.
        assert os.environ.get("KUBECONFIG") == "/run/pki/kubeconfig", "run this through make"
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"

    def __enter__(self):
        self.kubectl("create", "namespace", self.namespace)
        policy = "pod-security.kubernetes.io/enforce=restricted"
        self.kubectl("label", "namespace", self.namespace, policy)
        wait_for(lambda: self.get("serviceaccounts")["items"])
        self.add_secret(NAME, {"api-key": KEY, "hf-token": KEY})
        return self

    def __exit__(self, kind, *exception):
        if kind:
            print(self.report())
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")

    def report(self):
        names = self.kubectl("get", "pods", "--output=name").split()
        logs = ["kubectl", "--namespace", self.namespace, "logs", "--tail=20"]
        tails = [subprocess.getoutput(" ".join([*logs, name])) for name in names]
        return "\n".join([self.kubectl("get", "pods,events"), *tails])

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", "--namespace", self.namespace, *arguments, stdin=stdin)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, *resources, options=()):
        self.kubectl("apply", *options, "--filename=-", stdin=yaml.safe_dump_all(resources))

    def helm(self, *command, values):
        options = ["--namespace", self.namespace, "--set", f"image.repository={IMAGE}"]
        options += ["--set", "image.tag=cpu"]  # the test of two nodes needs torch
        options += ["--values", CHART / "examples/cpu.yaml", "--values", "-"]
        return run("helm", *command, NAME, CHART, *options, stdin=json.dumps(values))

    def deploy(self, values):
        """Install or upgrade the release, and wait until the rollout is over."""
        self.helm("upgrade", "--install", f"--timeout={PATIENCE}s", values=values)
        self.wait_rolled_out()

    def wait_rolled_out(self):
        self.kubectl("rollout", "status", f"deployment/{NAME}", f"--timeout={PATIENCE}s")
        wait_for(lambda: not any("deletionTimestamp" in p["metadata"] for p in self.pods()), 120)

    def scale(self, replicas):
        self.kubectl("scale", f"deployment/{NAME}", f"--replicas={replicas}")

    def pods(self):
        return self.get("pods", f"--selector=app.kubernetes.io/name={NAME}")["items"]

    def add_secret(self, name, keys):
        metadata = {"name": name}
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": keys})

    def add_volume(self, claim):
        """Create a folder on the node, and reserve it for the named claim."""
        folder = Path("/var/lib/volumes", f"{self.namespace}-{claim}")
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # as on most shared storage, fsGroup cannot be relied on
        anywhere = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
        spec = {
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "100Gi"},
            "claimRef": {"namespace": self.namespace, "name": claim},
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
        }
        metadata = {"name": folder.name}
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
        )
        return folder

    def add_model(self, source):
        """Copy a model to a volume. Return the copy, and the values that serve it."""
        folder = shutil.copytree(source, self.add_volume(f"{NAME}-models") / "model")
        for path in folder, *folder.iterdir():
            path.chmod(0o755)
        model = {"source": "volume", "path": "/models/model"}
        return folder, {"model": model, "volume": {"download": False}}

    def address(self):
        """Return the Service's address, which kube-proxy routes to a ready pod."""
        return self.get("service", NAME)["spec"]["clusterIP"]


def hold(address, port=80):
    """Wait until the Service has a ready pod, as KEDA's proxy does before it sends a request."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return socket.create_connection((address, port), timeout=0.02).close()
        except OSError:
            assert time.monotonic() < deadline, "the Service never had a ready pod"
            time.sleep(0.01)


def client(address):
    """Return a client that never retries, and keeps its connections until the server closes."""
    headers = {"Authorization": f"Bearer {KEY}"}
    url = f"http://{address}"
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def endpoint(variable, url):
    """Return an entry of `env` that points pods at a server on our loopback."""
    return {"name": variable, "value": url.replace("127.0.0.1", LOOPBACK)}


def generation(prompt=PROMPT):
    return {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 8}}


def greedy(release):
    hold(address := release.address())
    with client(address) as http:
        refused = http.post("/generate", json=generation(), headers={"Authorization": ""})
        assert refused.status_code == 401
        return http.post("/generate", json=generation()).raise_for_status().json()["output_ids"]


def expected(model, prompt=PROMPT):
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)
    return tokens[0, len(prompt) :].tolist()
