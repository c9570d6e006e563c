"""The files under configs/, and what a container would be started with."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
PRESETS_IN_IMAGE = "/etc/launch-server"


def resources():
    paths = sorted((CONFIGS / "kubernetes").rglob("*.yaml"))
    return [resource for path in paths for resource in yaml.safe_load_all(path.read_text())]


def find(kind, name="launch-server"):
    (found,) = [r for r in resources() if (r["kind"], r["metadata"]["name"]) == (kind, name)]
    return found


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def container_of(workload):
    (container,) = pod_of(workload)["containers"]
    return container


def arguments(container):
    return [argument.replace(PRESETS_IN_IMAGE, str(CONFIGS)) for argument in container["args"]]


def variables(container):
    """Without those from the Secret."""
    return {entry["name"]: entry["value"] for entry in container["env"] if "value" in entry}
