"""Reads the manifests under configs/, and the settings that their containers would get."""

import copy
import functools
import tempfile
from pathlib import Path

import yaml

from launcher.settings.parse import parse

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
PRESETS_IN_IMAGE = "/etc/launch-server"
OLDEST, NEWEST = "1.30", "1.37"


@functools.cache
def _resources():
    paths = sorted((CONFIGS / "kubernetes").rglob("*.yaml"))
    return [resource for path in paths for resource in yaml.safe_load_all(path.read_text())]


def resources():
    return copy.deepcopy(_resources())


def built_in(resource):
    """Return False for a custom resource, for which Kubernetes publishes no schema."""
    group = resource["apiVersion"].rpartition("/")[0]
    return "." not in group or group == "networking.k8s.io"


def find(kind, name="launch-server"):
    (found,) = [r for r in resources() if (r["kind"], r["metadata"]["name"]) == (kind, name)]
    return found


def template_of(workload):
    if workload["kind"] == "LeaderWorkerSet":
        return workload["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    return workload["spec"]["template"]


def pod_of(workload):
    return template_of(workload)["spec"]


def container_of(workload):
    (container,) = pod_of(workload)["containers"]
    return container


def arguments(container):
    return [word.replace(f"{PRESETS_IN_IMAGE}/", f"{CONFIGS}/") for word in container["args"]]


def variables(container):
    """Return a container's environment variables, except those that come from the Secret."""
    return {entry["name"]: entry["value"] for entry in container["env"] if "value" in entry}


def settings_of(workload):
    """Give the server's parser what Kubernetes would: flags, variables and the list of models."""
    container = pod_of(workload)["containers"][0]
    environment = variables(container)
    for entry in container["env"]:
        if "secretKeyRef" in entry.get("valueFrom", {}):
            environment[entry["name"]] = "a-key"
    annotations = template_of(workload).get("metadata", {}).get("annotations", {})
    with tempfile.NamedTemporaryFile("w") as models:
        print(annotations.get("launch-server/models"), file=models, flush=True)
        words = arguments(container)
        for name, value in {
            "$(NODE_RANK)": "0",
            "$(LWS_LEADER_ADDRESS)": "leader",
            "/etc/launch-server-models/models.yaml": models.name,
        }.items():
            words = [word.replace(name, value) for word in words]
        return parse(words, environment)
